"""What the server is started with, apart from the engine's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServerConfig:
    model: str | None = None
    adapter: str | None = None
    draft: str | None = None
    trust_remote_code: bool = False

    host: str = "127.0.0.1"
    port: int = 8080
    allowed_origins: Sequence[str] = ("*",)
    api_key: str | None = None

    sampling: dict[str, Any] = field(default_factory=dict)
    """Defaults for requests, by the names of the engine's Sampling."""
    use_generation_config: bool = False
    """Whether the model's file gives those that `sampling` does not."""
    max_tokens: int | None = None
    n_draft: int = 3
    chat_template: str = ""
    template_arguments: dict[str, Any] = field(default_factory=dict)
