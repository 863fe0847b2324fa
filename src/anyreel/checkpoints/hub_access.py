"""The token to send to the hub, and its refusals in the user's terms."""

import errno

import httpx2
from huggingface_hub import constants, errors, get_token

from anyreel import env
from anyreel.checkpoints.names import HubName
from anyreel.errors import CheckpointError

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGINGFACE_HUB_TOKEN", "HF_API_KEY")

# huggingface_hub's own errors derive from these.
HUB_ERRORS = (OSError, httpx2.HTTPError)


def token() -> str | None:
    """The token in our variables. Given None, huggingface_hub uses its saved login."""
    variable = _token_variable()
    if variable is None:
        return None
    value = env.read(variable)
    if value and not (value.isascii() and value.isprintable()):
        raise CheckpointError(f"{variable} holds characters that no hub token has. Copy the token again, or unset it.")
    return value


def _token_variable() -> str | None:
    return next(filter(env.read, TOKEN_VARIABLES), None)


def _token_origin() -> str | None:
    if variable := _token_variable():
        return f"the token in {variable}"
    return "the token of your saved login" if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and get_token() else None


def is_disk_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and (error.filename is not None or error.errno in (errno.ENOSPC, errno.EDQUOT))


def explain(error: BaseException, name: HubName) -> tuple[str, str]:
    """The cause of a failed request and its fix, as a clause and a sentence."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on", "Unset HF_HUB_OFFLINE (and TRANSFORMERS_OFFLINE) and run again."
    if not isinstance(error, errors.HfHubHTTPError):
        detail = " ".join(str(error).split()) or type(error).__name__
        return f"the hub at {constants.ENDPOINT} cannot be reached ({detail})", "Check the connection and run again."

    page, origin, status = f"{constants.ENDPOINT}/{name.repo_id}", _token_origin(), error.response.status_code
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        if origin is None:
            return "it is gated and no token is set", f"Accept its terms at {page}, then {log_in}."
        return f"it is gated and {origin} has no access", f"Accept its terms at {page} with that token's account."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"its revision {name.revision!r} was not found", f"Choose a branch, tag or commit listed at {page}."
    if isinstance(error, errors.RepositoryNotFoundError):
        private = f"check that {origin} may read it" if origin else log_in
        return "it was not found, as a local folder or on the hub", f"Check the spelling. If it is private, {private}."
    if status == httpx2.codes.UNAUTHORIZED and origin:
        return f"the hub rejected {origin}", f"Replace it with a valid one from {constants.ENDPOINT}/settings/tokens."
    if status == httpx2.codes.TOO_MANY_REQUESTS or status >= httpx2.codes.INTERNAL_SERVER_ERROR:
        return f"the hub is busy or down (HTTP {status})", "Run again in a few minutes."
    said = f": {error.server_message}" if error.server_message else ""
    return f"the hub refused it (HTTP {status}{said})", f"Check that {page} exists and that you may read it."
