"""Short ways to write Avro schemas and files."""

import fastavro


def record(name="Row", /, **fields):
    """A field is given by its type, or by a pair of its type and its other attributes."""
    pairs = {key: each if isinstance(each, tuple) else (each, {}) for key, each in fields.items()}
    described = [{"name": key, "type": kind, **more} for key, (kind, more) in pairs.items()]
    return {"type": "record", "name": name, "fields": described}


def array(items):
    return {"type": "array", "items": items}


def mapping(values):
    return {"type": "map", "values": values}


def enum(*symbols, **more):
    return {"type": "enum", "name": "Choice", "symbols": list(symbols), **more}


def write(path, schema, rows, codec="null", block_size=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, codec, sync_interval=block_size)
    return str(path)
