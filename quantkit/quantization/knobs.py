import os, json
K = json.loads(os.environ.get("KNOBS", "{}"))
def knob(name, default): return K.get(name, default)
