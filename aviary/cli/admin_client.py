"""Sends the managing commands to a service's admin routes."""

import json
from dataclasses import fields
from typing import Any, cast
from urllib.parse import quote

import httpx

from aviary.errors import AviaryError, SetupError
from aviary.service import control
from aviary.service.control import Command, Result, local_actor
from aviary.service.models.models import Applied

_CONNECT_S = 10  # There is no limit on the answer, since a rollover may take any time.


class HttpControl:
    """Manages a service through /admin/v1, with the same commands as a local one."""

    def __init__(self, url: str, credential: str) -> None:
        """Prepare to call the service at `url`, with an admin credential and this user's name."""
        self._url = url.rstrip("/").removesuffix("/v1").removesuffix("/admin")
        headers = {
            b"authorization": f"Bearer {credential}".encode(),
            b"x-aviary-actor": local_actor().encode(),
        }
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(None, connect=_CONNECT_S))

    def run(self, command: Command[Result]) -> Result:
        """Run a command through its admin route, and return its result."""
        return cast(Result, self._call_route(command))

    def shut_down(self, drain_s: float | None) -> None:
        """Ask the service to stop, after giving requests up to `drain_s` to finish."""
        self._send("POST", "shutdown", json={"drain_s": drain_s})

    def _call_route(self, command: Command[Any]) -> Any:
        """Send a command as the admin request that matches it, and return the command's result."""
        match command:
            case control.GetStatus():
                return self._send("GET", "status")
            case control.ApplyModels():
                models = [config.model_dump(mode="json", exclude_unset=True) for config in command.configs]
                options = {"force": command.force, "prune": command.prune, "dry_run": command.dry_run}
                return self._change_models("POST", "apply", json={"models": models} | options)
            case control.RemoveModels(models):
                return self._remove_models(models)
            case control.RollBack(name):
                return self._change_models("POST", "rollback", json={"name": name})
            case control.AddKey(key):
                limits = key.model_dump(mode="json", exclude={"digest"}, exclude_unset=True)
                return self._send("POST", "keys", json=limits | {"key_sha256": key.digest.hex()})
            case control.RevokeKey(name):
                return self._send("DELETE", "keys", name)
            case control.ListKeys():
                return self._send("GET", "keys")["data"]
            case control.SetTeam(team, must_be_new=True):
                return self._send("POST", "teams", json=team.model_dump(mode="json"))
            case control.SetTeam(team):
                return self._send(
                    "PUT", "teams", team.name, json=team.model_dump(mode="json", exclude={"name"})
                )
            case control.RemoveTeam(name):
                return self._send("DELETE", "teams", name)
            case control.ListTeams():
                return self._send("GET", "teams")["data"]
            case control.SetAlias(name, shares):
                return self._send("PUT", "aliases", name, json={"models": shares})
            case control.RemoveAlias(name):
                return self._send("DELETE", "aliases", name)
            case control.ListAliases():
                return self._send("GET", "aliases")["data"]
            case control.ReadUsage(wanted):
                given = {name: value for name, value in wanted._asdict().items() if value is not None}
                return json.dumps(self._send("GET", "usage", params=given)["data"])
            case control.ReadAudit(limit, after):
                return self._send("GET", "audit", params={"limit": limit, "after": after})["data"]
            case control.ReadLogs(model, limit, after):
                answer = self._send("GET", "logs", params={"model": model, "limit": limit, "after": after})
                return answer["next"], answer["data"]
        raise AviaryError(f"The admin routes have no {type(command).__name__}.")

    def _remove_models(self, models: tuple[str, ...]) -> Applied:
        """Remove models one by one, and return their merged outcomes.

        An unknown one goes first, so that a misspelling fails before any is removed.
        """
        running, removed = self._send("GET", "status")["models"], Applied()
        for model in sorted(dict.fromkeys(models), key=running.__contains__):
            applied = self._change_models("DELETE", "models", model)
            removed.outcomes, removed.unsaved = removed.outcomes | applied.outcomes, applied.unsaved
        return removed

    def _change_models(self, method: str, *path: str, **options: Any) -> Applied:
        """Send an admin request that applies, removes or rolls back models. Return each model's outcome."""
        answer = self._send(method, *path, **options)
        return Applied(**{field.name: answer[field.name] for field in fields(Applied)})

    def _send(self, method: str, *path: str, **options: Any) -> dict[str, Any]:
        """Call /admin/v1/PATH, and return its JSON, or raise SetupError. `options` go to httpx."""
        # A name of dots would otherwise be read as a step in the path.
        steps = "/".join(quote(step, safe="").replace(".", "%2E") for step in path)
        try:
            response = self._http.request(method, f"{self._url}/admin/v1/{steps}", **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SetupError(f"{self._url} did not answer: {error}. Check --address.") from None
        try:
            answer = dict(response.json())
            if not response.is_success and "outcomes" not in answer:  # Outcomes carry their own failures.
                raise SetupError(answer["error"]["message"])
        except (ValueError, TypeError, KeyError):
            raise SetupError(
                f"{self._url} answered {response.status_code}, and not as Aviary does."
            ) from None
        return answer
