"""Reads a dataset with Python's standard library alone, and prints each usable record as JSON.

A conversation is a list of [role, text] with an optional length limit; a trace's row is [ms, input, output, blocks].
"""

import csv
import json
import sys
import zipfile
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

ROLES = {"human": "user", "gpt": "assistant"}


def sheet_rows(path):
    book = zipfile.ZipFile(path)
    tree = lambda name: ElementTree.fromstring(book.read(f"xl/{name}.xml"))
    text = lambda node: "".join(part.text or "" for part in node.iterfind(".//{*}t"))
    strings = [text(item) for item in tree("sharedStrings")] if "xl/sharedStrings.xml" in book.namelist() else []
    value = lambda cell: strings[int(cell.findtext("{*}v"))] if cell.get("t") == "s" else text(cell)
    for row in tree("worksheets/sheet1").iterfind(".//{*}row"):
        yield {cell.get("r").rstrip("0123456789"): value(cell) for cell in row}


def records(path):
    if path.suffix == ".xlsx":
        header, *rows = sheet_rows(path)
        column = next(letter for letter, name in header.items() if name in ("prompt", "Questions"))
        return [{"prompt": row.get(column, "").strip()} for row in rows]
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return [{name: cell.strip() for name, cell in row.items()} for row in csv.DictReader(file)]
        if path.suffix == ".txt":
            return [{"prompt": line.strip()} for line in file]
        return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]


def said(record):
    if "conversations" in record:
        return [[ROLES[turn["from"]], turn["value"]] for turn in record["conversations"]]
    if "messages" in record:
        return [[message["role"], message["content"]] for message in record["messages"]]
    if "conversation" in record:
        system = [["system", record["system"]]] if "system" in record else []
        pairs = record["conversation"]
        return system + [each for pair in pairs for each in (["user", pair["human"]], ["assistant", pair["assistant"]])]
    if "turns" in record:
        return [["user", turn] for turn in record["turns"]]
    parts = [record[name] for name in ("prompt", "instruction", "context", "input") if record.get(name, "").strip()]
    return [["user", "\n\n".join(parts)]] + ([["assistant", record["output"]]] if "output" in record else [])


def reading(record):
    if "TIMESTAMP" in record:
        # Python reads six decimals, and the seventh is always 0.
        time = datetime.fromisoformat(record["TIMESTAMP"][:26]) - datetime(1970, 1, 1)
        return [time.total_seconds() * 1000, int(record["ContextTokens"]), int(record["GeneratedTokens"]), []]
    if "hash_ids" in record:
        return [record["timestamp"], record["input_length"], record["output_length"], record["hash_ids"]]
    record = record.get("body", record)
    messages = said(record)
    # A conversation can go no further than its first blank message.
    messages = list(takewhile(lambda message: message[1].strip(), messages))
    if len(messages) >= (2 if "conversations" in record else 1):
        return {"messages": messages, "limit": record.get("max_tokens")}


found = records(Path(sys.argv[1]))
json.dump({"records": len(found), "usable": list(filter(None, map(reading, found)))}, sys.stdout)
