"""Lists the tests that `make test` leaves to `make test-slow`, to keep CI within its time.

Each starts several processes, and varies a case that `make test` still runs in another form.
"""

import re

_PATTERNS = (
    "test_a_failed_job_reports_the_file_that_failed_it",
    "test_tfds_build_launches_with_an_image_and_every_option",
    "test_a_launcher_that_was_cut_off_rejoins_its_job",
    "test_a_builder_that_downloads_and_uses_tensorflow_runs",
    "test_a_stock_builder_that_downloads_runs_on_our_image",
    r"test_for_a_dataset_on_s3_the_downloads_stay_here\[.*\]",
    "test_a_flex_launch_leaves_a_slow_plan_to_its_job",
    "test_loaders_stream_from_a_bucket_and_leave_nothing_there",
    "test_the_job_request_is_small_for_a_million_files",
    "test_the_speech_builder_gives_the_same_bytes_on_dataflow",
    r"test_a_users_builder_runs_remotely\[(file-.*|package-tfds)\]",
    r"test_every_builder_gives_the_same_bytes_remotely_and_by_tfdss_way\[(?!table).*\]",
    r"test_a_killed_build_shows_the_old_dataset_or_the_new_and_resumes\[gcs-build-3\]",
    r"test_resume_change_damage_and_repair\[(?!image_folder|table).*-gcs\]",
    r"test_a_build_stopped_at_a_stuck_item_resumes_to_the_same_bytes\[9--9\]",
    r"test_an_update_on_dataflow_gives_the_local_bytes\[.*\]",
    r"test_every_released_dataset_follows_its_source\[(?!image_folder-tfrecord).*\]",
    r"test_on_a_cluster_the_launcher_of_an_update_reads_no_payload\[.*\]",
    "test_a_beam_builder_is_updated_on_dataflow",
    "test_a_source_and_keys_are_updated_on_s3",
    "test_dali_reads_an_updated_dataset_and_a_list_of_datasets",
    r"test_a_killed_build_shows_the_old_dataset_or_the_new_and_resumes\[local-keys-4\]",
    "test_a_beam_builder_runs_on_dataflow_with_its_code",
    "test_workers_that_have_only_the_wheel_write_the_same_bytes",
    "test_the_wheel_has_the_templates",
    "test_tfds_build_takes_imports_a_shard_size_and_a_config_with_options",
    "test_with_our_base_class_tfds_build_gives_the_same_and_publishes_it",
    r"test_a_users_builder_runs_remotely\[main-python\]",
    r"test_the_input_at_fault_is_named_and_nothing_hangs\[hang in a process\]",
    r"test_a_tfds_builder_gains_its_new_keys\[True-avro\]",
    r"test_resume_change_damage_and_repair\[table-avro-gcs\]",
    r"test_nothing_grows\[6\]",
    r"test_three_ways_in_give_one_result\[avro\]",
    r"test_audio_video_and_tables_have_their_own_workloads\[(audio|video).*\]",
)


def is_slow(test_name):
    return any(re.fullmatch(pattern, test_name) for pattern in _PATTERNS)
