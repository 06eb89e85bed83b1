"""`cdi-async crds`."""

import typer


def crds() -> None:
    """Print the CustomResourceDefinitions.

    Pipe them to `kubectl apply --server-side -f -`.
    """
    import json

    import yaml

    from cdi_async.api import crds as definitions

    # Through JSON, since YAML would write shared parts as anchors.
    print(yaml.safe_dump_all(json.loads(json.dumps(definitions.crds())), sort_keys=False, width=120), end="")


def register(app: typer.Typer) -> None:
    app.command()(crds)
