"""`plan` and `up`, in order: preflight, actions, preview (changes), apply (launch, head_setup, wait), and rollback."""
