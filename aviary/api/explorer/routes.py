"""The Explorer's data: the models' state, votes and the leaderboard. The page gets its answers from /v1."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from aviary.api.explorer.models import describe_aliases, describe_model
from aviary.api.explorer.pages import is_page, page_router
from aviary.api.explorer.ratings import rate
from aviary.api.explorer.tally import BallotEntry
from aviary.api.explorer.votes import Votes
from aviary.api.mount import Mount
from aviary.api.notices import note_warnings
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.config.base import Amount, Section
from aviary.config.service import ServiceConfig
from aviary.errors import InvalidRequest
from aviary.service.backend import Backend
from aviary.storage.stores import open_store

_FRESH = {"cache-control": "no-store"}

Measure = Annotated[Amount, Field(le=1e6)]


class Contestant(Section):
    model: str
    first_token_s: Measure | None = None
    tokens_per_s: Measure | None = None


class Ballot(Section):
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    answers: Annotated[list[Contestant], Field(min_length=2, max_length=3)]
    winner: str | None = None


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the Explorer's page, and its routes for models, votes and the leaderboard."""
    router = new_router()
    votes = Votes(open_store(service.state_location), service.state_folder / "votes.sqlite3")
    counting = ThreadPoolExecutor(1, "votes")  # So a crowd of voters holds up no other work.

    async def on_votes_thread(work: Callable[..., Any], *arguments: object) -> Any:
        """Run a blocking call on the one thread that handles votes."""
        return await asyncio.get_running_loop().run_in_executor(counting, work, *arguments)

    @router.get("/explorer/api/models")
    async def explorer_models(call: CurrentCall) -> Response:
        # States are read first, so that they tell whether a request sent just now wakes a model.
        cards, aliases = sorted(call.models(), key=lambda card: card.id.casefold()), describe_aliases(call)
        status = await backend.status()
        models = [describe_model(card, status.get(card.parent or card.id, {})) for card in cards]
        key = call.key
        caller = {"owner": key.tenant if key else "", "is_limited": bool(key and key.allowlists)}
        described = {"models": models, "aliases": aliases, "has_admin_routes": service.has_admin_routes}
        return json_response(described | caller, headers=_FRESH)

    @router.post("/explorer/api/votes", status_code=204)
    async def cast_vote(ballot: Ballot, call: CurrentCall, request: Request) -> None:
        # Any page can post to a service that has no keys, but it cannot add a header unless CORS allows it.
        if "origin" in request.headers and "x-requested-with" not in request.headers:
            raise InvalidRequest("Another site's page cannot vote. Open /explorer on this service.")
        aliases = call.aliases()  # An alias is rated under its own name, whichever of its models answered.
        entries = [
            BallotEntry(
                a.model if a.model in aliases else call.model(a.model).id, a.first_token_s, a.tokens_per_s
            )
            for a in ballot.answers
        ]
        models = {entry.model for entry in entries}
        if len(models) < len(entries):
            raise InvalidRequest("Each of the answers must be from another model.", param="answers")
        if ballot.winner is not None and ballot.winner not in models:
            raise InvalidRequest(
                "winner must be one of the answers' models, or null for a tie.", param="winner"
            )
        voter = call.key.tenant if call.key else ""
        await on_votes_thread(votes.cast, voter, ballot.id, entries, ballot.winner)

    @router.delete("/explorer/api/votes/{ballot}", status_code=204)
    async def withdraw_vote(ballot: str, call: CurrentCall) -> None:
        await on_votes_thread(votes.withdraw, call.key.tenant if call.key else "", ballot)

    @router.get("/explorer/api/leaderboard")
    async def leaderboard(call: CurrentCall) -> Response:
        visible = [row for row in await on_votes_thread(_rank, votes) if call.may_use(row["model"])]
        if not votes.is_whole:
            note_warnings(
                call.headers, ["Some votes are damaged, and not counted. The log names their file."]
            )
        return json_response({"models": visible}, headers=_FRESH)

    return Mount(routers=[page_router(), router], is_open=is_page)


def _rank(votes: Votes) -> list[Json]:
    """Tally the votes, and return the leaderboard's rows, best first. Equal ratings share a rank."""
    rows = (tally := votes.tally()).rows()
    ratings = rate([row["model"] for row in rows], tally.points)
    rows.sort(key=lambda row: (-ratings[row["model"]], -row["contests"], row["model"]))
    ranks: dict[int, int] = {}  # By rating.
    for place, row in enumerate(rows, 1):
        rating = ratings[row["model"]]
        row |= {"rating": rating, "rank": ranks.setdefault(rating, place)}
    return rows
