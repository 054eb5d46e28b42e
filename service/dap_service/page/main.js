// The entry point. A view is one module here, one <section id="NAME-view"> and one link in index.html.

import * as classify from "./classify_view.js";
import "./focus.js";
import * as history from "./history_view.js";
import * as jobs from "./jobs_view.js";
import * as review from "./review_view.js";
import { startRouter } from "./router.js";
import * as tasks from "./tasks_view.js";
import * as train from "./train_view.js";

startRouter({ classify, review, train, jobs, tasks, history });
