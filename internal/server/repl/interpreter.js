// The guest's side of package repl, for Node 16 and later. The block keeps its names
// from the code, and they are bound now, since the code may patch their modules.
{
  const [REQUESTS, STDOUT, STDERR] = [3, 4, 5];
  const { writeSync } = require("fs");
  const { inspect, promisify, types } = require("util");
  const { Script } = require("vm");
  const { parse, stringify } = JSON;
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

  const describe = (error) => {
    try {
      return inspect(error).replace(/\n +at .*(node:|\[eval\]).*?( \{)?$/gm, "$2");
    } catch {
      return "an exception that cannot be shown";
    }
  };
  const report = (error) => write(STDERR, `Uncaught ${describe(error)}\n`);

  const parses = (code) => {
    try {
      return Boolean(new Script(`async () => {${code}\n}`));
    } catch {
      return false;
    }
  };

  // Evaluated code has no import() of its own, so it borrows this script's. The
  // keyword is told from the same word in a string by whether "@" can take its place.
  globalThis[Symbol.for("import")] = (name, options) => import(name, options);
  const lendImport = (code) =>
    code.replace(/(?<![\w$.#])import(?=\s*\()/g, (word, at) => {
      const loan = "globalThis[Symbol.for('import')]";
      const fits = (text) => parses(code.slice(0, at) + text + code.slice(at + word.length));
      return !fits("@") && fits(loan) ? loan : word;
    });

  const interruptibly = (call) => {
    globalThis[Symbol.for("snapd")] = call;
    return new Script("this[Symbol.for('snapd')]()", { filename: "[eval]" }).runInThisContext({ breakOnSigint: true });
  };

  // Only the inspector keeps the declarations of code that awaits at its top level, and lets them be repeated.
  let post;
  const evaluateAwaiting = async (expression) => {
    if (!post) {
      const session = new (require("inspector").Session)();
      session.connect();
      post = promisify(session.post).bind(session);
    }
    const objectGroup = "run";
    const { result, exceptionDetails } = await interruptibly(() =>
      post("Runtime.evaluate", { expression, objectGroup, replMode: true, awaitPromise: true }),
    );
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

  // An import statement becomes a call. It is one only if the code before it is whole.
  const IMPORT = /(?<=^|;)([ \t]*)import\b\s*(?:([\w$\s,*{}]+?)\s*\bfrom\s*)?("[^"\n]*"|'[^'\n]*')(?:\s*with\s*(\{[^}]*\}))?/gm;
  const callImports = (code) => {
    let [done, rest] = ["", 0];
    for (const { 0: statement, 1: indent, 2: clause = "", 3: name, 4: attributes, index } of code.matchAll(IMPORT)) {
      if (!parses(done + code.slice(rest, index))) continue;
      const module = `await import(${name}${attributes ? `, { with: ${attributes} }` : ""})`;
      const bindings = [
        clause.match(/^[\w$]+/)?.[0].replace(/.+/, "{ default: $& }"),
        clause.match(/\*\s*as\s+([\w$]+)/)?.[1],
        clause.match(/\{[^}]*\}/)?.[0].replace(/\s+as\s+/g, ": "),
      ].filter(Boolean);
      const call = bindings.length ? `const ${bindings.map((b) => `${b} = ${module}`).join(", ")};` : `void (${module});`;
      [done, rest] = [done + code.slice(rest, index) + indent + call, index + statement.length];
    }
    return done + code.slice(rest);
  };

  // Imports are kept, since one that this cell does not use may be for the next.
  const stripTypes = (code) => {
    const roots = [require("path").join(process.execPath, "../../lib/node_modules"), "/usr/local/lib/node_modules"];
    const paths = [process.cwd(), ...roots.flatMap((root) => [root, `${root}/ijavascript`])]; // E2B's image has Babel there
    const [typescript, babel, preset] = ["typescript", "@babel/core", "@babel/preset-typescript"].map((name) => {
      try {
        return require.resolve(name, { paths });
      } catch {}
    });
    if (typescript && require(typescript).transpileModule) {
      const compilerOptions = { target: "esnext", module: "preserve", verbatimModuleSyntax: true };
      return require(typescript).transpileModule(code, { compilerOptions }).outputText;
    } else if (babel && preset) {
      const presets = [[preset, { onlyRemoveTypeImports: true }]];
      const options = { presets, filename: "cell.ts", configFile: false, babelrc: false, highlightCode: false };
      return require(babel).transformSync(code, options).code.replace(/^export \{\};$(?!\n)/m, "");
    } else if (require("module").stripTypeScriptTypes) {
      return require("module").stripTypeScriptTypes(code);
    }
    throw new Error("typescript needs Node 22.13 or later, or else `npm install -g typescript@5`");
  };

  // A stream that is interrupted in the middle of its own write holds back all later ones.
  const writeDirectly = (stream) => {
    stream.write = (data, ...rest) => {
      write(stream.fd, Buffer.from(data, typeof rest[0] === "string" ? rest[0] : undefined));
      rest.filter((argument) => typeof argument === "function").forEach((done) => process.nextTick(done));
      return true;
    };
  };

  let cells = 0;
  const runCell = async ({ code, language, env, event }, interrupted) => {
    const send = (message) => {
      const text = stringify(message).replace(/[^ -~]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
      for (const piece of [...text.match(/.{1,4000}/g), ""]) write(STDOUT, `${event}${piece}\n`);
    };
    if (cells === 0) [process.stdout, process.stderr].forEach(writeDirectly);
    const before = Object.keys(env).map((name) => [name, process.env[name]]);
    Object.assign(process.env, env);
    try {
      send({ count: code ? ++cells : cells });
      const script = lendImport(callImports(language === "typescript" ? stripTypes(code) : code));
      let [value] = await Promise.race([evaluateAwaiting(`${script}\n//# sourceURL=cell-${cells}`), interrupted]);
      if (types.isPromise(value)) value = await Promise.race([value, interrupted]);
      const whole = typeof value === "string" ? { maxStringLength: null, breakLength: Infinity } : {};
      if (value !== undefined) send({ result: { last: true, forms: { "text/plain": inspect(value, whole) } } });
    } catch (error) {
      const traceback = describe(error).replace("\n    at new Promise (<anonymous>)", "");
      const [name, value] = types.isNativeError(error) ? [error.name, error.message] : ["Error", traceback];
      send({ error: { name: String(name), value: String(value), traceback } });
    } finally {
      for (const [name, value] of before) {
        if (value === undefined) delete process.env[name];
        else process.env[name] = value;
      }
    }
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
        interrupted.catch(() => {}); // code that does not parse never waits for it
        if (request.event) {
          await runCell(request, interrupted);
        } else {
          const [value] = await Promise.race([evaluate(lendImport(request.code), `<run ${++count}>`), interrupted]);
          if (value !== undefined) write(STDOUT, `${inspect(value)}\n`);
        }
      } catch (error) {
        report(error);
      }
      await new Promise((resolve) => setImmediate(resolve));
      mark(request.end);
    }
  })();
}
