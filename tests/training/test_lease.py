import json

import pytest
from etils import epath

from jaxcam import JaxcamError
from jaxcam.training import lease
from jaxcam.training.lease import Lease


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_S", 0.2)
    return epath.Path(tmp_path)


def test_remote_owner_with_heartbeat_keeps_lease(workdir, monkeypatch):
    with Lease(workdir):
        monkeypatch.setattr(lease.socket, "gethostname", lambda: "other-host")
        with pytest.raises(JaxcamError, match="another run"), Lease(workdir):
            pass
    assert not list(workdir.iterdir())


def test_remote_owner_without_heartbeat_is_replaced(workdir):
    owner = {"host": "other-host", "pid": 1, "started": 0, "token": "expired"}
    (workdir / "owner.json").write_text(json.dumps(owner))
    with Lease(workdir):
        assert json.loads((workdir / "owner.json").read_text())["token"] != "expired"


def test_replaced_owner_raises_and_does_not_delete_new_lease(workdir, monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_S", 60)
    new_owner = json.dumps({"host": "other-host", "pid": 7, "started": 0, "token": "new"})
    with Lease(workdir) as old_lease:
        (workdir / "owner.json").write_text(new_owner)
        with pytest.raises(JaxcamError, match="process 7 on other-host"):
            old_lease.check_ownership()
    assert (workdir / "owner.json").read_text() == new_owner
