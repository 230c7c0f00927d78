"""A boto3 client for a process outside the cloud, whose calls come from the cloud's laptop."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config
from botocore.httpsession import URLLib3Session

from tests.minicloud.network import API_PORT, GATEWAY

CLONE_NEWNET = 0x40000000


def laptop_client(cloud_pid, service, region, **config):
    session = boto3.Session("laptop", "laptop", region_name=region)
    settings = Config(**{"retries": {"total_max_attempts": 1}} | config)
    client = session.client(service, endpoint_url=f"http://{GATEWAY}:{API_PORT}", config=settings)

    def send_from_laptop(request):
        with open(f"/proc/{cloud_pid}/root/run/netns/laptop") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return URLLib3Session().send(request)

    def send(request, **_):
        # A network namespace belongs to a thread, so each request gets a thread that ends with it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(send_from_laptop, request).result()

    client.meta.events.register("before-send", send)
    return client
