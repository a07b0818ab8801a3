"""Commands that print files for other tools."""

from typing import Annotated

import typer

from aviary.cli.console import note, reporting_errors, say_json
from aviary.cli.options import Models
from aviary.errors import SetupError

app = typer.Typer()
deploy = typer.Typer(help="Print the files that deploy models on a cluster.", no_args_is_help=True)
app.add_typer(deploy, name="deploy")


@deploy.command()
def kuberay(
    model: Models,
    name: Annotated[
        str, typer.Option(help="Of the RayService; its Secrets' names begin with it.")
    ] = "aviary",
    image: Annotated[str, typer.Option(help="For the head, and for workers without a GPU.")] = "aviary:cpu",
    gpu_image: Annotated[str, typer.Option(help="For workers with a GPU.")] = "aviary:cuda",
    tpu_image: Annotated[str, typer.Option(help="For workers that run on JAX.")] = "aviary:tpu",
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Give each worker a GPU, where a model file does not say.")
    ] = False,
    cpus: Annotated[
        int, typer.Option(min=1, max=1024, help="For each worker, where a model file does not say.")
    ] = 4,
    memory_gib: Annotated[
        int | None,
        typer.Option(min=1, max=65536, help="For each worker. By default it follows from the checkpoint."),
    ] = None,
    disk_gib: Annotated[
        int | None,
        typer.Option(
            min=1, max=65536, help="For each pod's weights. By default it follows from the checkpoint."
        ),
    ] = None,
    weights_claim: Annotated[
        str | None, typer.Option(help="A PersistentVolumeClaim that all pods keep the weights on.")
    ] = None,
    state: Annotated[
        str | None, typer.Option(help="An s3:// URI for the state. By default it is on a claim, NAME-state.")
    ] = None,
    redis: Annotated[
        str | None, typer.Option(help="HOST:PORT of a Redis, with which answers go on without the head.")
    ] = None,
    tls_secret: Annotated[
        str | None, typer.Option(help="A TLS Secret, with which the routers of --redis serve HTTPS.")
    ] = None,
    client_namespace: Annotated[
        list[str] | None, typer.Option(help="Let this namespace's pods call the API too. Repeatable.")
    ] = None,
    helm_values: Annotated[
        bool, typer.Option("--helm-values", help="Print the same as values for the Helm chart.")
    ] = False,
) -> None:
    """Print a KubeRay RayService, with a group of pods sized for each model."""
    from aviary.cluster.environment import prepare_process
    from aviary.config.loader import load_models
    from aviary.deploy.helm import write_values
    from aviary.deploy.kuberay import write_manifest
    from aviary.deploy.options import Options

    prepare_process()
    with reporting_errors():
        options = Options(
            name=name,
            image=image,
            gpu_image=gpu_image,
            tpu_image=tpu_image,
            gpu=gpu,
            cpus=cpus,
            memory_gib=memory_gib,
            weights_claim=weights_claim,
            disk_gib=disk_gib,
            state=state,
            redis=redis,
            tls_secret=tls_secret,
            client_namespaces=tuple(client_namespace or ()),
        )
        manifest = (write_values if helm_values else write_manifest)(load_models(model), options)
    print(manifest.text, end="")
    for line in manifest.notes:
        note(f"Note: {line}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of model files, for editors."""
    from aviary.config.json_schema import model_file_schema

    say_json(model_file_schema())


@app.command()
def catalog(
    name: Annotated[str | None, typer.Argument(help="Print this model file, to start your own from.")] = None,
) -> None:
    """List the model files that come with Aviary. --model takes their names."""
    from aviary.config.catalog import catalog_files

    files = catalog_files()
    with reporting_errors():
        if name is not None and name not in files:
            raise SetupError(f"The catalog has no {name!r}. `aviary catalog` lists what it has.")
    print("\n".join(files) if name is None else files[name].read_text().rstrip())
