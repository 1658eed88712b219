import { render } from "preact";
import { restoreSession } from "./api/session";
import { App } from "./app";

restoreSession();
render(<App />, document.body);
