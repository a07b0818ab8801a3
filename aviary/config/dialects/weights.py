"""Translates other tools' settings for where weights come from and how they are quantized."""

from collections.abc import Mapping

from aviary.config.dialects.translation import Translation

INIT = "engine_config.model_init_kwargs"
MIRROR = "engine_config.s3_mirror_config"
ONLY_S3 = "copy the weights to S3, to the Hub or to a folder"

_CHECKPOINT_FORMATS = (
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "gguf",
    "gptq",
    "gptq_marlin",
    "marlin",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
    "squeezellm",
)


def translate_quantization(file: Translation, key: str, at_load: Mapping[str, str]) -> None:
    """Rewrite another tool's quantization key as our `quantize`.

    `at_load` maps each of its load-time methods to our nearest one. A checkpoint format such as AWQ is
    dropped, and an unsupported method raises SetupError.
    """
    method = file.read(key, str)
    if method and method in at_load:
        file.replace(key, {f"{INIT}.quantize": at_load[method]}, f"the nearest to {method}")
    elif method in _CHECKPOINT_FORMATS:
        file.drop(key, f"{method} is the checkpoint's format; `aviary check` says whether that can be read")
    elif method not in (None, "int8", "int4"):
        file.refuse(
            key, f"{method} is not supported; use int8 or int4, with a checkpoint that is not quantized"
        )
    elif key != f"{INIT}.quantize":
        file.move(key, f"{INIT}.quantize")


def translate_mirror(file: Translation) -> None:
    """Rewrite an S3 mirror's `s3_sync_args` as our keys, and refuse what is not supported."""
    file.refuse_if_set(f"{MIRROR}.extra_files", "put the files beside the weights, or in the image")
    file.refuse_if_set(f"{MIRROR}.s3_aws_credentials", "use AWS's standard variables, or an instance's role")
    key = f"{MIRROR}.s3_sync_args"
    words = iter(file.read(key, list[str]) or ())
    settings: dict[str, object] = {}
    for word in words:
        option, _, value = word.partition("=")
        if option == "--no-sign-request":
            settings[f"{MIRROR}.anonymous"] = True
        elif option == "--endpoint-url":
            settings[f"{MIRROR}.endpoint_url"] = value or next(words, "")
        else:
            file.refuse(key, f"{option} is not supported; only --no-sign-request and --endpoint-url are")
    if settings:
        file.replace(key, settings)
    if not file.section(MIRROR).get("bucket_uri"):
        file.drop(MIRROR, "it has no bucket_uri")


def require_own_tokenizer(file: Translation, key: str) -> None:
    """Remove a tokenizer key, and raise SetupError if it names any but the model's own."""
    source = file.get("engine_config.hf_model_id") or file.get("engine_config.model_id")
    file.refuse_if_set(key, "put the tokenizer's files beside the weights", [source])
