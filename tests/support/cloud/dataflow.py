"""A mock of Dataflow's REST API that really runs each job's staged graph."""

import dataclasses
import http.server
import json
import pathlib
import subprocess
import threading

from tests.support.cloud import installed, workers


@dataclasses.dataclass
class Job:
    request: dict
    request_size: int
    state: str = "JOB_STATE_RUNNING"
    counters: dict = dataclasses.field(default_factory=dict)
    errors: list = dataclasses.field(default_factory=list)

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
        self.scripted_errors = None  # Set to fail each job with these, without running it.
        self.late_message_requests = 0  # How many requests for messages find none yet.
        self.may_start = threading.Event()
        self.may_start.set()
        self.start_pool = workers.pool
        self.flags = [
            *("--runner=DataflowRunner", "--project=my-project", "--region=europe-west4"),
            *("--temp_location=gs://bucket/temp", "--no_auth"),
            # Beam uses REST only if the host is spelled "localhost".
            f"--dataflow_endpoint=http://localhost:{self.server_port}",
        ]

    def submit(self, body):
        job = Job(json.loads(body), len(body))
        self.jobs.append(job)
        threading.Thread(target=self.run, args=[job], daemon=True).start()
        return {"id": f"job-{len(self.jobs)}", "currentState": "JOB_STATE_PENDING"}

    def describe(self, job_id, part):
        job = self.jobs[int(job_id.removeprefix("job-")) - 1]
        metrics = [
            {"name": {"name": name, "context": {"namespace": "shardwright"}}, "scalar": count}
            for name, count in job.counters.items()
        ]
        messages = [
            {"messageText": text, "time": f"2026-01-01T00:00:{second:02}Z"}
            for second, text in enumerate(job.errors)
        ]
        if part == "messages" and self.late_message_requests:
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

    def _run(self, job):
        folder = self.folder / f"job-{id(job)}"
        folder.mkdir()
        graph = self.fetch(job.options["pipelineUrl"], folder)
        staged = [self.fetch(each["location"], folder) for each in job.pool.get("packages", ())]
        wheels = [path for path in staged if path.suffix == ".whl"]
        python = self.image
        if wheels:
            packages = installed.on_beams_image(wheels)
            python = workers.environment_with(folder / "env", *wheels, packages=packages)
        script = pathlib.Path(__file__).with_name("run_graph.py")
        with self.start_pool(python) as address:
            command = [python, "-P", script, graph, address]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=240)
        if done.returncode:
            return [done.stderr]
        job.counters = json.loads(done.stdout.splitlines()[-1])
        return []


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        return

    def do_POST(self):
        self.reply(self.server.submit(self.rfile.read(int(self.headers["Content-Length"]))))

    def do_GET(self):
        job_id, _, part = self.path.partition("?")[0].partition("/jobs/")[2].partition("/")
        number = int(job_id.removeprefix("job-"))
        if number > len(self.server.jobs) or (not part and self.server.refusals):
            status = self.server.refusals.pop(0) if self.server.refusals else 404
            self.reply({"error": {"code": status, "message": "refused"}}, status)
        else:
            self.reply(self.server.describe(job_id, part))

    def reply(self, content, status=200):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)
