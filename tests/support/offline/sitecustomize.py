"""Fails any connection beyond loopback, in the tests and in each process that they start.

A test that makes a network of namespaces names it in TESTS_OWN_NETWORK.
"""

import ipaddress
import os
import sys


def _is_ours(host):
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    own_network = os.environ.get("TESTS_OWN_NETWORK")
    return address.is_loopback or bool(own_network and address in ipaddress.ip_network(own_network))


def _refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not _is_ours(host):
        raise RuntimeError(f"A test tried to reach {host}")


sys.addaudithook(_refuse_the_network)
