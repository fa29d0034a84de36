import os
def flag(name, default=0):
    for part in os.environ.get("DEV", "").split(","):
        key, _, value = part.partition("=")
        if key == name:
            return int(value or 1)
    return default
