"""A mock of Dataflow's REST API that really runs each job's staged graph."""

import dataclasses
import http.server
import json
import pathlib
import subprocess
import sys
import threading
import urllib.parse

from tests.support.cloud import installed, workers

WARNING, ERROR = "JOB_MESSAGE_WARNING", "JOB_MESSAGE_ERROR"


@dataclasses.dataclass
class Job:
    request: dict
    request_size: int
    state: str = "JOB_STATE_RUNNING"
    counters: dict = dataclasses.field(default_factory=dict)
    errors: list = dataclasses.field(default_factory=list)
    warnings: list = dataclasses.field(default_factory=list)

    @property
    def pool(self):
        return self.request["environment"]["workerPools"][0]

    @property
    def options(self):
        return self.request["environment"]["sdkPipelineOptions"]["options"]


class Dataflow(http.server.ThreadingHTTPServer):
    """A job with an image runs on `image`, a Python; any other gets the packages it staged."""

    def __init__(self, gcs, image, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.gcs, self.image, self.folder = gcs, image, folder
        self.jobs = []
        self.refusals = []  # The statuses with which to answer the next requests for a job.
        self.job_refusal = None  # Set to accept no job, for this reason.
        self.scripted_errors = None  # Set to fail each job with these, without running it.
        self.scripted_warnings = []  # Each job starts with these.
        self.late_message_requests = 0  # How many requests for errors find none yet.
        self.may_start = threading.Event()
        self.may_start.set()
        self.job_endpoint = None  # Set to run each graph there, not on Beam's in-process engine.
        self.start_pool = self._python_pool
        self.flags = [
            *("--runner=DataflowRunner", "--project=my-project", "--region=europe-west4"),
            *("--temp_location=gs://bucket/temp", "--no_auth"),
            # Beam uses REST only if the host is spelled "localhost".
            f"--dataflow_endpoint=http://localhost:{self.server_port}",
        ]

    def submit(self, body):
        job = Job(json.loads(body), len(body), warnings=self.scripted_warnings)
        self.jobs.append(job)
        threading.Thread(target=self.run, args=[job], daemon=True).start()
        return {"id": f"job-{len(self.jobs)}", "currentState": "JOB_STATE_PENDING"}

    def describe(self, job_id, part, only_errors=False):
        job = self.jobs[int(job_id.removeprefix("job-")) - 1]
        metrics = [
            {"name": {"name": name, "context": {"namespace": "shardwright"}}, "scalar": count}
            for name, count in job.counters.items()
        ]
        texts = [] if only_errors else [(WARNING, text) for text in job.warnings]
        texts += [(ERROR, text) for text in job.errors]
        messages = [
            {"messageText": text, "messageImportance": kind, "time": f"2026-01-01T00:00:{n:02}Z"}
            for n, (kind, text) in enumerate(texts)
        ]
        if only_errors and self.late_message_requests:
            self.late_message_requests -= 1
            messages = []
        answers = {"metrics": {"metrics": metrics}, "messages": {"jobMessages": messages}}
        return answers.get(part) or {"id": job_id, "currentState": job.state}

    def fetch(self, location, folder):
        prefix, _, name = location.partition("bucket/")[2].rpartition("/")
        (folder / name).write_bytes(self.gcs.contents(prefix)[name])
        return folder / name

    def run(self, job):
        self.may_start.wait()
        try:
            job.errors = self.scripted_errors or self._run(job)
        except Exception as error:
            job.errors = [f"The mock failed: {error!r}"]
        job.state = "JOB_STATE_FAILED" if job.errors else "JOB_STATE_DONE"

    def run_template(self, template):
        job = Job(json.loads(template), len(template))
        self.run(job)
        assert not job.errors, job.errors[0][-3000:]

    def _python_pool(self, folder):
        """Stands in for a machine whose `boot` has installed the files in `folder`."""
        python, wheels = self.image, list(folder.glob("*.whl"))
        if wheels:
            packages = installed.on_beams_image(wheels)
            python = workers.environment_with(folder / "env", *wheels, packages=packages)
        return workers.pool(python)

    def _run(self, job):
        folder = self.folder / f"job-{id(job)}"
        folder.mkdir()
        self.fetch(job.options["pipelineUrl"], folder)
        for package in job.pool.get("packages", ()):
            self.fetch(package["location"], folder)
        (folder / "options.json").write_text(json.dumps(job.options))
        script = pathlib.Path(__file__).with_name("run_graph.py")
        with self.start_pool(folder) as address:
            command = [sys.executable, "-P", script, address, self.job_endpoint or ""]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=900)
        if done.returncode:
            return [done.stderr]
        job.counters = json.loads(done.stdout.splitlines()[-1])
        return []


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        return

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.job_refusal:
            self.reply({"error": {"code": 429, "message": self.server.job_refusal}}, 429)
        else:
            self.reply(self.server.submit(body))

    def do_GET(self):
        job_id, _, part = self.path.partition("?")[0].partition("/jobs/")[2].partition("/")
        number = int(job_id.removeprefix("job-"))
        if number > len(self.server.jobs) or (not part and self.server.refusals):
            status = self.server.refusals.pop(0) if self.server.refusals else 404
            self.reply({"error": {"code": status, "message": "refused"}}, status)
        else:
            query = urllib.parse.parse_qs(self.path.partition("?")[2])
            only_errors = query.get("minimumImportance") in ([ERROR], ["4"])
            self.reply(self.server.describe(job_id, part, only_errors))

    def reply(self, content, status=200):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)
