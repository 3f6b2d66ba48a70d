from types import SimpleNamespace

from shoal.cluster.app import build_app

COMMIT = "c" * 40


def test_gateways_and_replicas_are_given_one_commit(monkeypatch):
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(sha=COMMIT))
    application = build_app({"model": "org/model", "device": "cpu"})
    gateway, _, [model], _ = application._bound_deployment.init_args
    replica, _ = model.replicas._bound_deployment.init_args
    assert gateway.revision == replica.engine_settings().revision == f"main@{COMMIT}"
