"""LiteLLM's providers that speak OpenAI's protocol or Anthropic's."""

import re
from typing import Literal, NamedTuple


class Provider(NamedTuple):
    variable_prefix: str  # The provider's variables are PREFIX_API_KEY and PREFIX_API_BASE.
    url: str = ""  # Without one, the file or the environment must give it.
    protocol: Literal["openai", "anthropic"] = "openai"
    suffix: str = ""  # What LiteLLM's `api_base` lacks of the base URL.

    @property
    def is_hosted(self) -> bool:
        """Whether the provider is a public service, rather than a server that the user runs."""
        return self.url.startswith("https:")

    def base_url(self, api_base: str) -> str:
        """Convert LiteLLM's `api_base` to the base URL that `remote.url` expects."""
        url = api_base.strip().rstrip("/")
        if self.protocol == "anthropic":
            return url.removesuffix("/v1/messages")
        return url if url.endswith(self.suffix) else url + self.suffix


_OLLAMA = Provider("OLLAMA", "http://localhost:11434", suffix="/v1")
PROVIDERS = {
    "openai": Provider("OPENAI", "https://api.openai.com/v1"),
    "text-completion-openai": Provider("OPENAI", "https://api.openai.com/v1"),
    "anthropic": Provider("ANTHROPIC", "https://api.anthropic.com", "anthropic"),
    "azure": Provider("AZURE", suffix="/openai/v1"),
    "cerebras": Provider("CEREBRAS", "https://api.cerebras.ai/v1"),
    "deepinfra": Provider("DEEPINFRA", "https://api.deepinfra.com/v1/openai"),
    "deepseek": Provider("DEEPSEEK", "https://api.deepseek.com/beta"),
    "fireworks_ai": Provider("FIREWORKS_AI", "https://api.fireworks.ai/inference/v1"),
    "gemini": Provider("GEMINI", "https://generativelanguage.googleapis.com/v1beta/openai"),
    "groq": Provider("GROQ", "https://api.groq.com/openai/v1"),
    "mistral": Provider("MISTRAL", "https://api.mistral.ai/v1"),
    "moonshot": Provider("MOONSHOT", "https://api.moonshot.ai/v1"),
    "nvidia_nim": Provider("NVIDIA_NIM", "https://integrate.api.nvidia.com/v1"),
    "openrouter": Provider("OPENROUTER", "https://openrouter.ai/api/v1"),
    "sambanova": Provider("SAMBANOVA", "https://api.sambanova.ai/v1"),
    "together_ai": Provider("TOGETHERAI", "https://api.together.ai/v1"),
    "xai": Provider("XAI", "https://api.x.ai/v1"),
    "hosted_vllm": Provider("HOSTED_VLLM"),
    "litellm_proxy": Provider("LITELLM_PROXY"),
    "llamafile": Provider("LLAMAFILE", "http://127.0.0.1:8080/v1"),
    "lm_studio": Provider("LM_STUDIO"),
    "openai_like": Provider("OPENAI_LIKE"),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
}
_BARE_NAMES = {"openai": r"gpt-|chatgpt-|o\d|text-embedding-|ft:", "anthropic": "claude-"}


def split_model(model: str, provider: str | None) -> tuple[str, str]:
    """Split a LiteLLM model such as "openai/gpt-4o" into its provider and the provider's name for it.

    `provider` is an explicit `custom_llm_provider`. The result's is empty if it cannot be inferred.
    """
    if provider:
        return provider, model.removeprefix(f"{provider}/")
    if known := [name for name, start in _BARE_NAMES.items() if re.match(start, model)]:
        return known[0], model
    prefix, _, rest = model.partition("/")
    return (prefix, rest) if rest else ("", model)
