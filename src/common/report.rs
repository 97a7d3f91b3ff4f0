//! Plain text for reports.

use spillway_telemetry::output::Stream;

/// Prints a line. Unlike `println!`, it outlives a reader that has gone away.
pub fn say(text: &str) {
    Stream::Stdout.print(format!("{text}\n").as_bytes());
}

/// Indented rows with their columns lined up. Those in `right` are set to the right.
pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>, right: &[usize]) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [_; N] = std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        // A width in a format string has 16 bits, and the last column may hold any message.
        let cells = row.iter().zip(widths).enumerate().map(|(i, (cell, width))| {
            let gap = " ".repeat(width - cell.chars().count());
            if right.contains(&i) { format!("  {gap}{cell}") } else { format!("  {cell}{gap}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Names come from files and servers, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
