"""Which pretrained model the tests and the docs' snippets run."""

import functools
import warnings

DOCUMENTED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUBSTITUTE = "openai-community/gpt2"


@functools.cache
def name() -> str:
    """The one that the docs name, or GPT-2 where a mirror of the hub lacks that."""
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot_download(DOCUMENTED, allow_patterns="config.json")
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        warnings.warn(f"Running {SUBSTITUTE} in place of {DOCUMENTED}: {error}", stacklevel=2)
        return SUBSTITUTE
    return DOCUMENTED
