"""Writes the same records as Parquet in many ways, into the folder given. Prints the records and the files' names.

With --fixture, it writes the three records of test/fixtures/records.parquet to the path given.
"""

import datetime
import io
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

WAYS = {
    **{codec: {"compression": codec} for codec in ["none", "snappy", "gzip", "brotli", "zstd", "lz4"]},
    "small-pages": {"data_page_size": 64, "write_batch_size": 7},
    "small-pages-v2": {"data_page_size": 64, "write_batch_size": 7, "data_page_version": "2.0", "compression": "zstd"},
    "small-groups": {"row_group_size": 100, "write_page_index": True},
    "plain": {"use_dictionary": False},
    "dictionary-overflow": {"dictionary_pagesize_limit": 200, "write_batch_size": 50},
    "old-lists": {"use_compliant_nested_type": False, "use_deprecated_int96_timestamps": True},
}


def make_record(rng, index):
    call = {"id": f"c{index}", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "é\n😀" * rng.choice([1, 5, 400]) + str(index)},
        {"role": "assistant", "content": None, "tool_calls": [call] * rng.randrange(3)},
        {"role": "tool", "content": "", "tool_call_id": f"c{index}"},
    ]
    record = {
        "messages": messages[: rng.randrange(4)],
        "max_tokens": rng.randrange(2**40),
        "hash_ids": [rng.randrange(99) for _ in range(rng.choice([0, 3, 300]))],
        "temperature": rng.random(),
        "stream": rng.random() < 0.5,
        "body": {"model": f"m{index % 3}"},
    }
    return record if index == 2 else {name: value for name, value in record.items() if rng.random() < 0.8}


def write_all(folder):
    rng = random.Random(0)
    records = [make_record(rng, index) for index in range(1000)]
    table = pa.Table.from_struct_array(pa.array(records))
    for name, options in WAYS.items():
        pq.write_table(table, f"{folder}/{name}.parquet", **options)
    print(json.dumps({"records": records, "files": [f"{name}.parquet" for name in WAYS]}))


def write_fixture(path):
    png = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(png, "PNG")
    user = {"role": "user", "content": "Hi"}
    columns = {
        "messages": [[user], [user, {"role": "assistant", "content": None, "tool_calls": [{"id": "c"}]}], None],
        "max_tokens": pa.array([7, None, 2**40], pa.int64()),
        "time": [datetime.datetime(2024, 1, 2, 3, 4, 5, 6000), None, None],
        "schema": pa.array(['{"default": null}', None, None], pa.json_()),
        "image": [{"bytes": png.getvalue(), "path": "x.png"}, {"bytes": None, "path": "y.png"}, None],
        "audio": [None, None, b"\xff\x00\xfe"],
    }
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False)


write_fixture(sys.argv[2]) if sys.argv[1] == "--fixture" else write_all(sys.argv[1])
