import pytest

from oarlock.comm.nccl import default_environment, links


@pytest.mark.parametrize(
    ("line", "link"),
    [
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read", "P2P"),
        ("Channel 03 : 1[1] -> 0[0] via SHM/direct/direct", "SHM"),
        ("Channel 01/0 : 1[0] -> 0[0] [receive] via NET/Socket/0", "NET/Socket"),
        ("Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/12/GDRDMA/Shared", "NET/IB/GDRDMA"),
        ("Channel 01/0 : 0[0] -> 8[0] [send] via NET/IBext_v8/1(3)/GDRDMA", "NET/IBext_v8/GDRDMA"),
        ("Channel 01/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/2", "NET/AWS-Libfabric"),
    ],
)
def test_a_connection_is_named_by_its_kind(line, link):
    log = ["pod:7:7 [0] NCCL INFO Using network Socket", f"pod:7:9 [0] NCCL INFO {line}"]
    assert links(log) == {link}


def test_nccl_binds_the_interface_that_reaches_the_leader(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert default_environment("127.0.0.1")["NCCL_SOCKET_IFNAME"] == "=lo"


def test_the_users_interface_is_left_alone(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert not any(name.startswith("NCCL_SOCKET") for name in default_environment("127.0.0.1"))
