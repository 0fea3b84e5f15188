"""The regions and credentials of Amazon Bedrock and Google Vertex AI. Their SDKs are imported by the first request."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from declaim.core.errors import ConfigurationError, LMAuthError, LMTransportError
from declaim.core.optional_dependencies import require_extra
from declaim.lm.wire.authorization import CredentialCache, KeyGetter, build_bearer_header

AWS_REGION_VARIABLES = ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION")
VERTEX_PROJECT_VARIABLES = ("VERTEXAI_PROJECT", "GOOGLE_CLOUD_PROJECT")
VERTEX_LOCATION_VARIABLES = ("VERTEXAI_LOCATION", "GOOGLE_CLOUD_LOCATION")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# These values become part of a URL to which credentials are sent, so they must not be able to change its domain.
_REGION_PATTERN = r"[a-z]+(-[a-z]+)*(-?\d+)?"
_PROJECT_PATTERN = r"([a-z0-9][a-z0-9.-]*:)?[a-z0-9-]+"


class BedrockAuthorizer:
    """Authorize requests with a Bedrock API key if there is one, and with a SigV4 signature otherwise.

    Args:
        base_url: The base URL. Unless it is the user's, it may contain the placeholder `{region}`.
        get_api_key: Returns the API key, or None.
        is_custom_url: Whether `base_url` is the user's `api_base`, to which AWS credentials are never sent.
    """

    def __init__(self, base_url: str, get_api_key: KeyGetter, *, is_custom_url: bool) -> None:
        self._base_url = base_url
        self._get_api_key = get_api_key
        self._is_custom_url = is_custom_url
        self._credentials = CredentialCache(self._load_credentials)

    @cached_property
    def _session(self) -> Any:
        with require_extra("bedrock", "A bedrock/ model"):
            from botocore.session import Session

        return Session()

    async def authorize_request(
        self, path: str, options: Mapping[str, object], body: bytes
    ) -> tuple[str, dict[str, str]]:
        """Return the regional URL of `path`, and the key or the signature of `body`."""
        session = self._session  # reports a missing extra before a streamed reply is billed
        api_key = await self._get_api_key()
        if self._is_custom_url:
            return self._base_url + path, build_bearer_header(api_key)
        region = _get_option_or_variable(options, "aws_region_name", AWS_REGION_VARIABLES) or _read_profile_region(
            session
        )
        region = _validate_url_part("aws_region_name", region, _REGION_PATTERN, AWS_REGION_VARIABLES[1])
        url = self._base_url.format(region=region) + path
        if api_key:
            return url, build_bearer_header(api_key)
        return url, _sign_request(url, body, await self._credentials.get_credentials(), region)

    def _load_credentials(self) -> Any:
        from botocore import exceptions

        try:
            credentials = self._session.get_credentials()
            if credentials:
                return credentials.get_frozen_credentials()
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise LMTransportError(f"Could not refresh the AWS credentials: {error}") from None
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise LMAuthError(f"Could not load the AWS credentials: {error}") from None
        raise LMAuthError(
            "No AWS credentials. Configure them as for the AWS CLI, set AWS_BEARER_TOKEN_BEDROCK, or pass api_key."
        )


def _read_profile_region(session: Any) -> object:
    from botocore.exceptions import BotoCoreError

    try:
        return session.get_config_variable("region")
    except BotoCoreError as error:
        raise ConfigurationError(f"Could not read the AWS configuration: {error}") from None


def _sign_request(url: str, body: bytes, credentials: Any, region: str) -> dict[str, str]:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    request = AWSRequest("POST", url, data=body)
    SigV4Auth(credentials, "bedrock", region).add_auth(request)
    return dict(request.headers)


class _GoogleAccount(NamedTuple):
    headers: dict[str, str]
    project: str | None


class VertexAuthorizer:
    """Authorize requests with the user's OAuth token, or else with Application Default Credentials.

    Args:
        base_url: The base URL. Unless it is the user's, it may contain the placeholder `{subdomain}`.
        get_api_key: Returns the OAuth token, or None.
        is_custom_url: Whether `base_url` is the user's `api_base`, to which default credentials are never sent.
    """

    def __init__(self, base_url: str, get_api_key: KeyGetter, *, is_custom_url: bool) -> None:
        self._base_url = base_url
        self._get_api_key = get_api_key
        self._is_custom_url = is_custom_url
        self._default_credentials: tuple[Any, str | None] | None = None
        self._account = CredentialCache(self._load_account)

    async def authorize_request(
        self, path: str, options: Mapping[str, object], body: bytes
    ) -> tuple[str, dict[str, str]]:
        """Return the URL of `path`, whose `{project}` and `{location}` are filled in, and the token."""
        location = _get_option_or_variable(options, "vertex_location", VERTEX_LOCATION_VARIABLES) or "global"
        location = _validate_url_part("vertex_location", location, _REGION_PATTERN, VERTEX_LOCATION_VARIABLES[1])
        project = _get_option_or_variable(options, "vertex_project", VERTEX_PROJECT_VARIABLES)
        token = await self._get_api_key()
        if token or self._is_custom_url:
            headers = build_bearer_header(token)
        else:
            headers, default_project = await self._account.get_credentials()
            project = project or default_project
        project = _validate_url_part("vertex_project", project, _PROJECT_PATTERN, VERTEX_PROJECT_VARIABLES[1])
        base_url = self._base_url
        if not self._is_custom_url:
            base_url = base_url.format(subdomain=_get_vertex_subdomain(location))
        return base_url + path.format(project=project, location=location), headers

    def _load_account(self) -> _GoogleAccount:
        with require_extra("vertex", "A vertex_ai/ model"):
            import google.auth
            from google.auth import exceptions
            from google.auth.transport.requests import Request

        headers: dict[str, str] = {}
        try:
            self._default_credentials = self._default_credentials or google.auth.default(scopes=_GOOGLE_SCOPES)
            credentials, project = self._default_credentials
            if not credentials.valid:
                credentials.refresh(Request())
            credentials.apply(headers)
        except exceptions.GoogleAuthError as error:
            is_temporary = isinstance(error, exceptions.TransportError) or error.retryable
            error_class = LMTransportError if is_temporary else LMAuthError
            raise error_class(f"Could not load the Google credentials: {error}") from None
        return _GoogleAccount(headers, project)


def _get_vertex_subdomain(location: str) -> str:
    if location == "global":
        return "aiplatform"
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep"
    return f"{location}-aiplatform"


def _get_option_or_variable(options: Mapping[str, object], option_name: str, variables: tuple[str, ...]) -> object:
    """Return the option if it is set, or else the first of the environment variables that is."""
    return options.get(option_name) or next(filter(None, map(os.environ.get, variables)), None)


def _validate_url_part(option_name: str, value: object, pattern: str, variable: str) -> str:
    if not value:
        raise ConfigurationError(f"{option_name} is not set. Pass LM(..., {option_name}=...), or set {variable}.")
    if not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise ConfigurationError(f"{option_name} (or {variable}) is not a valid ID, got {value!r}.")
    return value
