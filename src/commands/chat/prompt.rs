//! The interactive loop: reads a line, and runs it as a command or sends it.

use anyhow::{Context, Result};
use rustyline::{
    Config, DefaultEditor,
    config::Behavior,
    error::ReadlineError::{Eof, Interrupted},
};

use super::{
    conversation::{Conversation, ReplyEnd},
    screen::note,
};
use crate::common::report::printable;

const HELP: &str = "\
/clear        forgets the conversation
/system TEXT  sets the system prompt, or with no text removes it
/exit         leaves, as Ctrl-D does
Ctrl-C stops a reply. A line that ends in \\ goes on in the next one.";

pub async fn run(mut conversation: Conversation) -> Result<()> {
    // The prompt goes to the terminal even when the replies go to a file.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    note(&format!("Chatting with {}. /help lists the commands, and Ctrl-D leaves.", printable(&conversation.model)));
    loop {
        let line;
        // The supervisor shares this thread, and must be able to restart a child meanwhile.
        (line, editor) = tokio::task::spawn_blocking(move || (read(&mut editor), editor)).await?;
        let line = match line {
            Err(Eof) => return Ok(()),
            Err(Interrupted) => {
                note("Ctrl-D leaves.");
                continue;
            }
            line => line.context("cannot read from the terminal")?,
        };
        match line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), "")) {
            ("", _) => {}
            ("/exit" | "/quit", "") => return Ok(()),
            ("/clear", "") => {
                conversation.messages.clear();
                note("The conversation is forgotten.");
            }
            ("/system", text) => {
                conversation.system = Some(text.trim().to_owned()).filter(|text| !text.is_empty());
                note(if text.is_empty() { "There is no system prompt now." } else { "The system prompt is set." });
            }
            (word, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                note(HELP)
            }
            _ => match conversation.ask(&line).await {
                Ok(ReplyEnd::Finished { figures }) => note(&format!("{figures}\n")),
                Ok(ReplyEnd::Stopped) => note("Stopped.\n"),
                Ok(ReplyEnd::OutputClosed) => return Ok(()),
                Err(error) => note(&format!("error: {}\n", printable(&format!("{error:#}")))),
            },
        }
    }
}

fn read(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    let mut text = editor.readline("> ")?;
    while text.ends_with('\\') {
        text.pop();
        text = format!("{text}\n{}", editor.readline("  ")?);
    }
    Ok(text)
}
