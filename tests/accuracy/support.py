import json

import numpy as np


def log_text(answers, dtype="<i4"):
    entries = [
        {
            "seq_id": number,
            "qsl_idx": index,
            "data": np.array(ids, dtype).tobytes().hex().upper(),
            "token_count": len(ids),
        }
        for number, (index, ids) in enumerate(answers)
    ]
    return "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
