"""`spillway chat`, in a pipe and on a terminal, and the shell completions."""

import contextlib
import os
import pty
import re
import select
import subprocess

import psutil
import pytest

import harness
import scripted
from harness import BINARY, Finished, run, wait_until

METADATA = scripted.model_metadata(
    scripted.byte_tokenizer(added=["<think>", "</think>"]), "{# <think> </think> #}" + scripted.TEMPLATE
)
CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


@pytest.fixture(scope="module")
def cluster():
    with scripted.cluster(METADATA, gateway=["--api-key", "sesame"]) as running:
        yield running


def flags(cluster):
    return "--url", cluster.server.url, "--api-key", "sesame"


def piped(data, *arguments):
    command = [BINARY, "chat", *arguments]
    done = subprocess.run(command, input=data, env=harness.environment(), capture_output=True, timeout=harness.TIMEOUT)
    return Finished(command, done.returncode, done.stdout.decode(), done.stderr.decode())


def turns(cluster):
    return re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", cluster.worker.last_prompt, re.S)


class Terminal(contextlib.AbstractContextManager):
    """`spillway chat` with a controlling terminal of its own."""

    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        env = harness.environment({"TERM": "xterm", "NO_COLOR": None})
        command = ["setsid", "--ctty", BINARY, "chat", *arguments]
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self.unread = b""

    def until(self, text):
        """What is printed up to the next `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], harness.TIMEOUT)[0], self.unread
            self.unread += os.read(self.master, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def press(self, keys):
        os.write(self.master, keys.encode())

    def at_prompt(self, keys):
        # The line editor turns bracketed paste on as it starts to read.
        self.until("\x1b[?2004h")
        self.press(keys)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)


def test_piped_input_is_one_message_and_only_the_answer_goes_to_stdout(cluster):
    cluster.worker.say("<think>Hm\x1b[2J</think>你好\x1b]0;title\x07\x9b2J\r\nbye")
    done = piped(b"a\nb\n", "Sum", "up", *flags(cluster), "--system", "Be brief", "--temperature", "0.5")
    assert (done.returncode, done.stdout, done.stderr) == (0, "你好␛]0;title␇\ufffd2J\nbye\n", "Hm␛[2J\n\n")
    assert turns(cluster) == ["Be brief", "Sum up\n\na\nb"] and cluster.worker.last.sampling.temperature == 0.5
    done = piped(b"Hi", *flags(cluster), "--max-tokens", "3")
    assert done.stdout == "" and "reasoning" in done.stderr


def test_mistakes_and_failures_get_one_line(cluster):
    piped(b" \n", *flags(cluster)).assert_mistake("no message")
    piped(b"\xff", *flags(cluster)).assert_mistake("UTF-8")
    piped(b"Hi", "--url", cluster.server.url).assert_mistake("needs an API key")
    piped(b"Hi", *flags(cluster), "--model", "other").assert_mistake("other", "scripted")
    piped(b"Hi", *flags(cluster), "--num-tokens", "64").assert_mistake("--num-tokens", "--url")
    cluster.worker.say("", failure="it broke\x1b[2J")
    piped(b"Hi", *flags(cluster)).assert_mistake("it broke [2J")


def test_a_conversation_on_a_terminal(cluster):
    with Terminal(*flags(cluster)) as terminal:
        cluster.worker.say("<think>?</think>Half of it", hold_at=7)
        terminal.at_prompt("one\r")
        terminal.until("\x1b[2m?\x1b[0m")
        terminal.until("Half")
        terminal.press(CTRL_C)
        wait_until(lambda: cluster.worker.last in cluster.worker.cancelled, "the request to be cancelled")
        cluster.worker.say("Whole")
        terminal.at_prompt("\x1b[200~two\nlines\x1b[201~\r")
        terminal.until("tok/s")
        assert turns(cluster) == ["one", "Half", "two\nlines"]
        for keys in ("dropped" + CTRL_C, "/clear\r", "/system Be brief\r", UP * 4 + "\r"):
            terminal.at_prompt(keys)
        terminal.until("tok/s")
        assert (
            turns(cluster)[0] == "Be brief" and len(turns(cluster)) == 2 and turns(cluster)[1] in ("one", "two\nlines")
        )
        terminal.at_prompt(CTRL_D)
        assert terminal.process.wait(harness.TIMEOUT) == 0


def test_its_own_server_outlives_ctrl_c_and_ends_with_it(smollm2):
    with Terminal("--model", smollm2, "--device", "cpu", "--temperature", "0", "--num-tokens", "1024") as terminal:
        terminal.at_prompt("Write a long story about a dragon.\r")
        children = psutil.Process(terminal.process.pid).children()
        terminal.until("about a dragon.")
        terminal.until(" the")
        terminal.press(CTRL_C)
        terminal.until("Stopped.")
        terminal.at_prompt("/clear\r")
        terminal.at_prompt("What is the capital of France?\r")
        assert "Paris" in terminal.until("tok/s")
        assert len(children) == 3 and all(child.is_running() for child in children)
        terminal.at_prompt("/exit\r")
        assert terminal.process.wait(harness.TIMEOUT) == 0 and not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("c", "chat convert completions"),
        ("serve --moe-s", "--moe-strategy"),
        ("worker --superv", ""),
        ("completions z", "zsh"),
    ],
)
def test_bash_completes(words, offered):
    script = """COMP_WORDS=(spillway $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _spillway spillway "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", f"{run('completions', 'bash').stdout}\n{script}", "bash", words]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == offered
