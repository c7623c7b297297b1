"""Decides which requests the server accepts.

Without a token, it trusts the programs on its own machine. A browser is one of them, and any page can make it send a
request: directly, which the `Origin` header shows, or by DNS rebinding, which the `Host` header shows.
"""

import hmac
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from stepline.errors import SetupError
from stepline.serve.wire import Refusal

TOKEN_VARIABLE = "STEPLINE_TOKEN"


class Access:
    """`guard` is the middleware. Without a token, the server may listen only on loopback."""

    def __init__(self, host: str, token: str) -> None:
        self._token = _bytes(token)
        if not self._token and not _is_loopback(host):
            raise SetupError(
                f"other machines can reach --host {host!r}, so it needs a bearer token; "
                f"set one with `export {TOKEN_VARIABLE}=$(openssl rand -hex 32)`"
            )

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_from_another_site(request):
            raise Refusal(HTTPStatus.FORBIDDEN, "requests from another site's page are refused; call from its backend")
        if not self._token:
            _require_local_name(request.headers.get("Host", "localhost"))
        elif request.path != "/health":  # A load balancer's probe has no token.
            self._require_token(request.headers.get("Authorization", ""))
        return await handler(request)

    def _require_token(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_bytes(token), self._token):
            raise Refusal(
                HTTPStatus.UNAUTHORIZED, f"send the server's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`"
            )


def _is_from_another_site(request: web.Request) -> bool:
    # A browser's plain GET has no Origin, and some WebSocket libraries send the server's own.
    host, origin = request.headers.get("Host"), request.headers.get("Origin")
    is_foreign = origin not in (None, f"http://{host}", f"https://{host}")
    return is_foreign or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def _require_local_name(host: str) -> None:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not _is_loopback(name):
        raise Refusal(
            HTTPStatus.FORBIDDEN, f"without {TOKEN_VARIABLE}, the server answers only as localhost or by its address"
        )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _bytes(token: str) -> bytes:
    return token.strip().encode(errors="surrogateescape")
