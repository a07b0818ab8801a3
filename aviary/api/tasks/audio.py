"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import fastapi
from fastapi import Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from aviary.api.bodies import Body, Refusal
from aviary.api.call import Call
from aviary.api.forms import read_form
from aviary.api.openai.validation import validated
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.engine.request import Recording, Request, Transcript

MAX_FILE_BYTES = 100_000_000
PATHS = TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"

router = new_router()


class AudioFields(Body):
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "stream": Refusal("a transcript comes whole", ("false", "False", False)),
        "timestamp_granularities": Refusal("only segments have times", (["segment"],)),
        "include": Refusal("a transcript has no logprobs", ([],)),
    }

    model: str
    language: str | None = None
    prompt: Annotated[str, Field(max_length=8192)] = ""
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1, strict=False)] = 0

    def read_request(self, content: bytes, *, translates: bool) -> Request:
        language = self.language.lower().partition("-")[0] if self.language else None  # Browsers say en-US.
        recording = Recording(content, language, translates, self.prompt, self.temperature)
        return Request(task="transcribe", prompts=("",), param="file", recording=recording)


@router.post(TRANSCRIPTIONS)
async def create_transcription(request: fastapi.Request, call: CurrentCall) -> Response:
    return await _answer(request, call, translates=False)


@router.post(TRANSLATIONS)
async def create_translation(request: fastapi.Request, call: CurrentCall) -> Response:
    return await _answer(request, call, translates=True)


async def _answer(request: fastapi.Request, call: Call, *, translates: bool) -> Response:
    async with read_form(request, min(MAX_FILE_BYTES, call.service.max_upload_bytes), "model") as (
        form,
        file,
    ):
        given = {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name]
            for name in form
            if name != "file"
        }
        content = await file.read()
    if not call.service.strict_requests:
        given, unknown = AudioFields.set_aside_unknown(given)
        call.ignore(*unknown)
    fields = validated(AudioFields, given)
    [whole] = await (
        await call.start(fields.model, fields.read_request(content, translates=translates))
    ).whole()
    transcript = whole.transcript
    assert transcript
    if fields.response_format in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(transcript, is_vtt=fields.response_format == "vtt"))
    if fields.response_format == "text":
        return PlainTextResponse(transcript.text + "\n")
    body: Json = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": math.ceil(whole.audio_seconds)},
    }
    if fields.response_format == "verbose_json":
        body |= {
            "task": "translate" if translates else "transcribe",
            "language": "english" if translates else transcript.language,
            "duration": transcript.seconds,
            "segments": [
                {"id": at, "start": start, "end": end, "text": text}
                for at, (start, end, text) in enumerate(transcript.segments)
            ],
        }
    return json_response(body)


def _subtitles(transcript: Transcript, *, is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        point = "." if is_vtt else ","
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    cues = ["WEBVTT\n\n"] * is_vtt
    for number, (start, end, text) in enumerate(transcript.segments, 1):
        line = " ".join(text.replace("-->", "->").split())
        cues.append(f"{number}\n" * (not is_vtt) + f"{clock(start)} --> {clock(end)}\n{line}\n\n")
    return "".join(cues)
