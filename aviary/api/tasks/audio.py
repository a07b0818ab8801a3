"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import fastapi
from fastapi import Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.datastructures import FormData

from aviary.api.bodies import Body, Refusal
from aviary.api.call import Call, RunOutput
from aviary.api.forms import read_form
from aviary.api.openai.errors import error_body
from aviary.api.openai.validation import validated
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, LazyArray, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.engine.request import Delta, Recording, Request, Segment
from aviary.errors import InvalidRequest

MAX_FILE_BYTES = 100_000_000
PATHS = TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"

router = new_router()


class AudioFields(Body):
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "timestamp_granularities": Refusal("only segments have times", (["segment"],)),
        "keywords": Refusal("Whisper takes such words in `prompt`"),
        "known_speaker_names": Refusal("Whisper does not tell speakers apart"),
        "known_speaker_references": Refusal("Whisper does not tell speakers apart"),
        "include": Refusal("a transcript has no logprobs", ([],)),
    }

    model: str
    language: str | None = None
    prompt: Annotated[str, Field(max_length=8192)] = ""
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1, strict=False)] = 0
    stream: Annotated[bool, Field(strict=False)] = False

    def read_request(self, content: bytes, *, translates: bool) -> Request:
        """Build the request to transcribe the audio in `content`, or to translate it into English."""
        language = self.language.lower().partition("-")[0] if self.language else None  # Browsers say en-US.
        recording = Recording(content, language, translates, self.temperature)
        return Request(task="transcribe", prompts=(self.prompt,), param="file", recording=recording)


@router.post(TRANSCRIPTIONS)
async def create_transcription(request: fastapi.Request, call: CurrentCall) -> Response:
    return await _transcribe(request, call, translates=False)


@router.post(TRANSLATIONS)
async def create_translation(request: fastapi.Request, call: CurrentCall) -> Response:
    return await _transcribe(request, call, translates=True)


async def _transcribe(request: fastapi.Request, call: Call, *, translates: bool) -> Response:
    """Transcribe or translate an uploaded recording, and answer in the format asked for."""
    limit = min(MAX_FILE_BYTES, call.service.max_upload_bytes)
    async with read_form(request, limit, "model") as (form, file):
        fields = _read_fields(form, call)
        await call.admit(fields.model)
        content = await file.read()
    output = await call.start(fields.model, fields.read_request(content, translates=translates))
    if fields.stream:
        return EventStream(_events(output), Framing(error_body), call.service.keep_alive_s)
    [whole] = await output.whole()
    if fields.response_format in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(whole.segments, is_vtt=fields.response_format == "vtt"))
    if fields.response_format == "text":
        return PlainTextResponse(whole.text.strip() + "\n")
    usage = {"type": "duration", "seconds": math.ceil(round(whole.audio_seconds, 6))}
    details = (
        _verbose_fields(whole, translates=translates) if fields.response_format == "verbose_json" else {}
    )
    return json_response({"text": whole.text.strip(), "usage": usage} | details)


def _read_fields(form: FormData, call: Call) -> AudioFields:
    """Validate the form's fields other than the file, and return them. One named `NAME[]` is a list."""
    given = {
        name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name]
        for name in form
        if name != "file"
    }
    if not call.service.strict_requests:
        given, unknown = AudioFields.set_aside_unknown(given)
        call.ignore(*unknown)
    fields = validated(AudioFields, given)
    if fields.stream and fields.response_format not in ("json", "text"):
        raise InvalidRequest("A stream has no times. Use the response_format json or text.", param="stream")
    return fields


async def _events(output: RunOutput) -> AsyncIterator[Json]:
    """Yield a `transcript.text.delta` event for each new piece of text, and then `transcript.text.done`."""
    text = ""
    async for _, delta in output:
        if new := delta.text if text else delta.text.lstrip():
            text += new
            yield {"type": "transcript.text.delta", "delta": new}
    yield {"type": "transcript.text.done", "text": text}


def _verbose_fields(whole: Delta, *, translates: bool) -> Json:
    """Return the task, language, duration and segments that `verbose_json` adds."""
    return {
        "task": "translate" if translates else "transcribe",
        "language": "english" if translates else whole.language,
        "duration": round(whole.audio_seconds, 6),
        "segments": LazyArray(
            lambda at: {"id": at} | whole.segments[at]._asdict(), range(len(whole.segments))
        ),
    }


def _subtitles(segments: Sequence[Segment], *, is_vtt: bool) -> str:
    """Format the segments as an SRT or WebVTT file."""

    def clock(seconds: float) -> str:
        """Format a time as a subtitle's HH:MM:SS and milliseconds."""
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        point = "." if is_vtt else ","
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    cues = ["WEBVTT\n\n"] * is_vtt
    for number, segment in enumerate(segments, 1):
        line = " ".join(segment.text.replace("-->", "->").split())
        cues.append(
            f"{number}\n" * (not is_vtt) + f"{clock(segment.start)} --> {clock(segment.end)}\n{line}\n\n"
        )
    return "".join(cues)
