"""The user data that ends a machine which nobody ever comes to set up."""

from __future__ import annotations

import math
from shlex import quote

from muster.constants import WATCHDOG_POLL_S
from muster.updater.agent.layout import PLAN
from muster.updater.plan import Safeguards

# It counts its own sleeps, since the clock may be set during the first boot. A connection of the user's counts as a
# login, so a long upload before the first plan is safe.
_WATCHDOG = """\
user=$1 unstarted=$2 max_age=$3 age=0 alone=0
while sleep {poll}; do
  home=$(getent passwd "$user" | cut -d: -f6)
  [ -n "$home" ] && [ -e "$home/{plan}" ] && exit
  age=$((age + {poll})) alone=$((alone + {poll}))
  if [ -n "$(who)" ] || pgrep -u "$user" ^sshd; then alone=0; fi
  if [ "$max_age" -ge 0 -a $age -ge "$max_age" ] || [ "$unstarted" -ge 0 -a $alone -gt "$unstarted" ]; then
    shutdown -h now && exit
  fi
done"""


def boot_script(safeguards: Safeguards, ssh_user: str, max_age_s: float | None) -> str:
    """Returns at once. What it leaves behind stands down when the agent has a plan."""
    if safeguards.unstarted_s is None and max_age_s is None:
        return "#!/bin/sh\n"
    limits = " ".join(
        str(-1 if limit is None else max(math.ceil(limit), 0)) for limit in (safeguards.unstarted_s, max_age_s)
    )
    watchdog = quote(_WATCHDOG.format(poll=WATCHDOG_POLL_S, plan=PLAN))
    return (
        "#!/bin/sh\n"
        'PATH="/usr/local/sbin:$PATH:/usr/sbin:/sbin"\n'
        f"setsid sh -c {watchdog} muster-watchdog {quote(ssh_user)} {limits} </dev/null >/dev/null 2>&1 &\n"
    )
