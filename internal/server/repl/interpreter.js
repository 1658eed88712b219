// The guest's side of package repl, for Node 16 and later. The block keeps its names
// from the code, and they are bound now, since the code may patch their modules.
{
  const [REQUESTS, STDOUT, STDERR] = [3, 4, 5];
  const { writeSync } = require("fs");
  const { inspect, promisify, types } = require("util");
  const { Script } = require("vm");
  const { parse } = JSON;
  const { setImmediate } = globalThis;

  const write = (fd, text) => {
    for (let rest = Buffer.from(text); rest.length > 0; ) {
      try {
        rest = rest.subarray(writeSync(fd, rest));
      } catch (error) {
        if (error.code !== "EAGAIN") throw error;
      }
    }
  };
  const mark = (text) => [STDOUT, STDERR].forEach((fd) => write(fd, text));

  const report = (error) => {
    let text = "an exception that cannot be shown";
    try {
      text = inspect(error).replace(/\n +at .*(node:|\[eval\]).*?( \{)?$/gm, "$2");
    } catch {}
    write(STDERR, `Uncaught ${text}\n`);
  };

  // Evaluated code has no import() of its own, so it borrows this script's. The
  // keyword is told from the same word in a string by whether "@" can take its place.
  globalThis[Symbol.for("import")] = (name, options) => import(name, options);
  const lendImport = (code) =>
    code.replace(/(?<![\w$.#])import(?=\s*\()/g, (word, at) => {
      const loan = "globalThis[Symbol.for('import')]";
      const fits = (text) => {
        try {
          return new Script(`async () => {${code.slice(0, at)}${text}${code.slice(at + word.length)}\n}`);
        } catch {
          return false;
        }
      };
      return !fits("@") && fits(loan) ? loan : word;
    });

  // Only the inspector keeps the declarations of code that awaits at its top level.
  let post;
  const evaluateAwaiting = async (expression) => {
    if (!post) {
      const session = new (require("inspector").Session)();
      session.connect();
      post = promisify(session.post).bind(session);
    }
    const objectGroup = "run";
    const { result, exceptionDetails } = await post("Runtime.evaluate", { expression, objectGroup, replMode: true, awaitPromise: true });
    const box = (globalThis[Symbol.for("snapd")] = []);
    const { objectId } = (await post("Runtime.evaluate", { expression: "this[Symbol.for('snapd')]", objectGroup })).result;
    await post("Runtime.callFunctionOn", { objectId, functionDeclaration: "function (v) { this[0] = v }", arguments: [result] });
    await post("Runtime.releaseObjectGroup", { objectGroup });
    if (exceptionDetails) throw box[0];
    return box;
  };

  // The value comes in an array, so that one with a `then` is not taken for a promise.
  const evaluate = async (code, filename) => {
    let script;
    try {
      script = new Script(code, { filename });
    } catch (error) {
      if (/\bawait\b/.test(code)) return evaluateAwaiting(code);
      throw error;
    }
    const value = script.runInThisContext({ breakOnSigint: true, displayErrors: false });
    return [types.isPromise(value) ? await value : value];
  };

  let interrupt = () => {};
  process.on("SIGINT", () => interrupt(new Error("Script execution was interrupted by `SIGINT`")));
  process.on("uncaughtException", report);
  process.on("unhandledRejection", report);
  // What the code has printed must be in the pipe before the mark that follows it.
  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking(true);

  (async () => {
    const input = new (require("net").Socket)({ fd: REQUESTS, readable: true, writable: false });
    let count = 0;
    for await (const line of require("readline").createInterface({ input })) {
      let request;
      try {
        request = parse(line);
      } catch {
        continue; // its sender was cut off
      }
      mark(request.begin);
      try {
        const interrupted = new Promise((_, reject) => (interrupt = reject));
        const [value] = await Promise.race([evaluate(lendImport(request.code), `<run ${++count}>`), interrupted]);
        if (value !== undefined) write(STDOUT, `${inspect(value)}\n`);
      } catch (error) {
        report(error);
      }
      await new Promise((resolve) => setImmediate(resolve));
      mark(request.end);
    }
  })();
}
