// The guest's side of package repl, for a JDK from 11 on. A running JVM cannot change its
// environment, so variables are system properties.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.net.URLDecoder;
import java.util.*;
import jdk.jshell.*;

class Interpreter {
  static final JShell shell = JShell.builder().executionEngine("local").build();
  static OutputStream stdout, stderr;
  static String event;
  static volatile boolean interrupted;

  public static void main(String[] arguments) throws IOException {
    stdout = new FileOutputStream("/proc/self/fd/4", true);
    stderr = new FileOutputStream("/proc/self/fd/5", true);
    sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> {
      interrupted = true;
      shell.stop();
    });
    System.getenv().forEach(System.getProperties()::putIfAbsent);
    shell.eval("import java.util.*;");
    shell.eval("import java.io.*;");

    var requests = new BufferedReader(new FileReader("/proc/self/fd/3"));
    int count = 0;
    for (String line; (line = requests.readLine()) != null; ) {
      if (!line.endsWith(",!")) continue; // its sender was cut off
      var words = Arrays.stream(line.split(",")).map(word -> URLDecoder.decode(word, UTF_8)).toArray(String[]::new);
      var before = new HashMap<String, String>();
      for (int i = 4; i + 1 < words.length; i += 2) before.put(words[i], System.setProperty(words[i], words[i + 1]));
      event = words[2];
      interrupted = false;
      mark(words[0]);
      if (!words[3].isEmpty()) send("{\"count\": " + ++count + "}");
      evaluate(words[3]);
      before.forEach((name, value) -> System.getProperties().compute(name, (key, now) -> value));
      mark(words[1]);
    }
    System.exit(0);
  }

  static void evaluate(String code) throws IOException {
    String last = null;
    while (!code.isBlank() && !interrupted) {
      var next = shell.sourceCodeAnalysis().analyzeCompletion(code);
      if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
      boolean whole = next.completeness().isComplete();
      for (SnippetEvent outcome : shell.eval(whole ? next.source() : code)) {
        if (outcome.causeSnippet() != null) continue; // an earlier declaration that this one affects
        if (failed(outcome)) return;
        boolean isExpression = outcome.snippet().kind() == Snippet.Kind.EXPRESSION
            || outcome.snippet().subKind() == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND;
        last = isExpression ? outcome.value() : null;
      }
      code = whole ? next.remaining() : "";
    }
    if (interrupted) fail("Interrupted", "", "");
    else if (last != null) send("{\"result\": {\"last\": true, \"forms\": {\"text/plain\": " + quoted(last) + "}}}");
  }

  static boolean failed(SnippetEvent outcome) throws IOException {
    JShellException thrown = outcome.exception();
    if (thrown != null) {
      String name = thrown instanceof EvalException ? ((EvalException) thrown).getExceptionClassName() : "UnresolvedReference";
      String value = Objects.toString(thrown.getMessage(), "");
      var trace = new StringBuilder(name + ": " + value);
      for (var frame : thrown.getStackTrace()) trace.append("\n\tat ").append(frame);
      fail(name, value, trace.toString());
    } else if (outcome.status() == Snippet.Status.REJECTED) {
      var messages = new StringJoiner("\n");
      shell.diagnostics(outcome.snippet()).forEach(problem -> messages.add(problem.getMessage(null)));
      fail("CompilationError", messages.toString(), outcome.snippet().source().strip() + "\n" + messages);
    }
    return thrown != null || outcome.status() == Snippet.Status.REJECTED;
  }

  static void fail(String name, String value, String traceback) throws IOException {
    send("{\"error\": {\"name\": " + quoted(name) + ", \"value\": " + quoted(value) + ", \"traceback\": " + quoted(traceback) + "}}");
  }

  static String quoted(String text) {
    var json = new StringBuilder("\"");
    for (char c : text.toCharArray()) {
      json.append(c < ' ' || c > '~' || c == '"' || c == '\\' ? String.format("\\u%04x", (int) c) : c);
    }
    return json + "\"";
  }

  static void send(String json) throws IOException {
    for (int at = 0; at < json.length(); at += 4000) {
      stdout.write((event + json.substring(at, Math.min(at + 4000, json.length())) + "\n").getBytes(UTF_8));
    }
    stdout.write((event + "\n").getBytes(UTF_8));
  }

  static void mark(String text) throws IOException {
    System.out.flush();
    System.err.flush();
    stderr.write(text.getBytes(UTF_8));
    stdout.write(text.getBytes(UTF_8));
  }
}
