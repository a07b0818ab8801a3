"""Fails when Ray changes what ray_private replaces. Its other calls run in the service tests."""

import inspect
import pickle
import subprocess
import sys
from unittest.mock import Mock

from ray import serve
from ray._private import node, services, worker
from ray.serve._private import client, default_impl, grpc_util, replica

from aviary.cluster import ray_private


def test_the_dashboard_and_monitors_start_only_through_the_methods_that_we_replace():
    source = inspect.getsource(node)
    for name in ("start_api_server", "start_monitor", "start_log_monitor"):
        assert (
            source.count(f"services.{name}(")
            == inspect.getsource(getattr(node.Node, name)).count(f"services.{name}(")
            == 1
        )
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    original = node.Node.start_api_server
    with ray_private.without_dashboard():
        assert node.Node.start_api_server is not original
    assert node.Node.start_api_server is original


def test_the_preloaded_module_keeps_pandas_from_serve_alone():
    code = (
        "import sys, aviary.cluster.preload, ray.serve; print('pandas' in sys.modules);"
        "import pandas; print(len(pandas.DataFrame([1])))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "1"]


def test_a_replica_opens_its_port_through_the_function_that_we_replace():
    source = inspect.getsource(replica)
    assert source.count('"[::]:0"') == source.count('add_port_to_grpc_server(self._server, "[::]:0")') == 1


def test_a_clusters_alerts_stay_out_of_the_results(monkeypatch, capsys):
    monkeypatch.setattr(worker, "print_to_stdstream", worker.print_to_stdstream)
    monkeypatch.setattr(worker, "_internal_kv_initialized", lambda: False)
    driver, stopped = Mock(), Mock(is_set=Mock(side_effect=[False, True]))
    driver.gcs_error_subscriber.poll.return_value = None, {"job_id": None, "error_message": "A node died."}
    ray_private.send_alerts_to_stderr()
    worker.listen_error_messages(driver, stopped)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "A node died." in printed.err


def test_a_code_version_reaches_the_controller():
    assert ray_private.with_code_version(serve.deployment(name="a")(object), "v").version == "v"
    assert "deployment._version or" in inspect.getsource(client)


def test_the_grpc_ingress_binds_through_the_function_that_we_replace(monkeypatch):
    source = inspect.getsource(grpc_util.start_grpc_server)
    assert "from ray.serve._private.default_impl import add_grpc_address" in source
    assert 'add_grpc_address(server, f"[::]:{grpc_options.port}")' in source
    monkeypatch.setattr(default_impl, "add_grpc_address", default_impl.add_grpc_address)
    options = pickle.loads(pickle.dumps(ray_private.grpc_options("::1", 9000, "a.b")))
    default_impl.add_grpc_address(server := Mock(), f"[::]:{options.port}")
    server.add_insecure_port.assert_called_once_with("[::1]:9000")
