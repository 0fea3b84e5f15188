"""The process that runs a model's JavaScript. It is executed as a script, and imports nothing from the library.

Each message is one line of JSON. The parent sends a script. The worker responds with `calls`, whose outcomes the
parent then sends, or with a final `value` or `error`. The engine receives only strings, never a host function.
"""

import faulthandler
import json
import sys
from types import ModuleType
from typing import Any

MAX_MESSAGE_BYTES = 8_000_000
MAX_STACK_BYTES = 512 * 1024

PRELUDE = """(function (tools, code) {
  const {stringify, parse} = JSON, AsyncFunction = (async () => {}).constructor;
  const pendingPromises = [], printed = [];
  let queue = [], finalState = null;
  const throwMissingAwait = () => { throw new TypeError("A promise was used as a value. Put await before the call."); };
  Promise.prototype.toJSON = Promise.prototype[Symbol.toPrimitive] = throwMissingAwait;
  const replaceValue = (key, v) => {
    if (typeof v === "bigint" || v instanceof Error || (typeof v === "number" && !isFinite(v))) return String(v);
    if (v instanceof Map) return Object.fromEntries(v);
    return v instanceof Set ? [...v] : v;
  };
  const replaceArgument = (key, v) => {
    if (typeof v === "number" && Math.abs(v) >= 2 ** 53 && Math.abs(v) < 1e21)
      throw new RangeError(v + " may have lost digits. Write it as a BigInt or a string.");
    return replaceValue(key, v);
  };
  const reviveBigInt = (key, v) => /^-?\\d+$/.test(v?.$bigint) ? BigInt(v.$bigint) : v;
  const formatLogPart = part => typeof part === "string" ? part : stringify(part, replaceValue);
  const log = (...parts) => void printed.push(parts.map(formatLogPart).join(" "));
  globalThis.console = {log, info: log, warn: log, error: log, debug: log};
  for (const [identifier, name, keys] of tools) {
    globalThis[identifier] = (...values) => new Promise((resolve, reject) => {
      const isNamed = values.length === 1 && values[0]?.constructor === Object;
      if (!isNamed && values.length > keys.length) throw new TypeError(identifier + " takes one object of arguments.");
      const args = isNamed ? values[0] : Object.fromEntries(values.map((value, i) => [keys[i], value]));
      queue.push([name, stringify(args, replaceArgument)]);
      pendingPromises.push({resolve, reject});
    });
  }
  (async () => {
    let script;
    try { script = AsyncFunction("return (" + code.replace(/[;\\s]+$/, "") + "\\n)"); }
    catch { script = AsyncFunction(code); }
    const value = await script();
    return stringify(value, replaceValue);
  })().then(value => { finalState = {value: value ?? null}; },
            error => { finalState = {error: error === null ? "InternalError: out of memory" : String(error)}; });
  return function (outcomes) {
    if (outcomes !== null) {
      for (const [ok, value] of parse(outcomes, outcomes.includes('"$bigint"') ? reviveBigInt : undefined)) {
        const {resolve, reject} = pendingPromises.shift();
        ok ? resolve(value) : reject(new Error(value));
      }
      return null;
    }
    const calls = queue;
    queue = [];
    if (calls.length) return stringify({calls});
    return stringify({printed, ...(finalState ?? {error: "The script waits for a promise that nothing will settle."})});
  };
})"""


def _send_message(line: str) -> None:
    data = line.encode(errors="replace")
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(f"The script's output is over {MAX_MESSAGE_BYTES:,} bytes.")
    sys.stdout.buffer.write(data + b"\n")
    sys.stdout.buffer.flush()


def _run_script(engine: ModuleType, request: dict[str, Any]) -> None:
    context = engine.Context()
    context.set_memory_limit(request["max_memory_bytes"])
    context.set_max_stack_size(MAX_STACK_BYTES)
    outcomes = None
    while True:
        # The parent enforces the timeout. This timer ends an infinite loop if the parent was killed.
        faulthandler.dump_traceback_later(request["timeout"] + 1, exit=True)
        try:
            if outcomes is None:
                tools = context.parse_json(json.dumps(request["tools"]))
                advance_script = context.eval(PRELUDE)(tools, request["code"])
            else:
                advance_script(outcomes)
            while context.execute_pending_job():
                pass
            line = advance_script(None)
        finally:
            faulthandler.cancel_dump_traceback_later()
        _send_message(line)
        if not line.startswith('{"calls"'):
            return
        outcomes = sys.stdin.buffer.readline().decode()


def main() -> None:
    sys.path.append(sys.argv[1])
    import _quickjs

    for line in sys.stdin.buffer:
        try:
            _run_script(_quickjs, json.loads(line))
        except (_quickjs.JSException, MemoryError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            if reason in ("", "null"):
                reason = "InternalError: out of memory"
            _send_message(json.dumps({"error": reason}))


if __name__ == "__main__":
    main()
