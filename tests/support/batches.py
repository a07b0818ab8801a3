"""Files in OpenAI's batch format, and their results."""

import json

from tests.support.service import eventually


def request(name, url="/v1/completions", **body):
    return {"custom_id": str(name), "method": "POST", "url": url, "body": {"model": "tiny"} | body}


def jsonl(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()


def parse(content):
    return [json.loads(line) for line in content.splitlines()]


def text_of(record):
    choice = record["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def error_of(record):
    return record["error"] or record["response"]["body"].get("error")


def flawed_rows(max_tokens=40):
    """60 rows, of which the 11th is too long and the 23rd is cut short."""
    rows = [
        request(n, prompt=f"Bird {n}", max_tokens=max_tokens, seed=n, ignore_eos=True) for n in range(1, 61)
    ]
    rows[10]["body"]["prompt"] = "heron " * 5000
    rows[22] = json.dumps(rows[22])[:-20]
    return rows


def check_flawed_rows(records):
    assert sorted(int(record["custom_id"]) for record in records) == list(range(1, 61))
    too_long, cut = (next(each for each in records if each["custom_id"] == name) for name in ("11", "23"))
    assert (too_long["error"], too_long["response"]["status_code"]) == (None, 400)
    assert error_of(too_long)["code"] == "context_length_exceeded"
    assert (cut["response"], cut["error"]["line"], cut["error"]["code"]) == (None, 23, "invalid_value")
    assert sum(not error_of(record) for record in records) == 58


def saved_records(parts):
    """What a journal's folder holds."""
    lines = (line for part in parts.glob("[0-9]*") for line in part.read_text().splitlines())
    return [json.loads(line.partition("\t")[2]) for line in lines]


def submit(client, content, endpoint="/v1/completions", **options):
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def wait_for(client, batch, status="completed"):
    def ended():
        found = client.batches.retrieve(batch.id)
        return found.status in ("completed", "failed", "expired", "cancelled") and found

    batch = eventually(ended, 180)
    assert batch.status == status, batch
    return batch


def download(client, file_id):
    return parse(client.files.content(file_id).content) if file_id else []
