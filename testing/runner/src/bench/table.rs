//! Markdown tables that also read well as plain text.

/// Lays out `lines`, of which the first is the heading. Columns in `text` are flush left.
pub(super) fn markdown(lines: &[Vec<String>], text: &[usize]) -> String {
    let columns = lines.first().map_or(0, Vec::len);
    let width = |column: usize| lines.iter().map(|line| line[column].len()).fold(3, usize::max);
    let render = |cell: &dyn Fn(usize, usize) -> String| {
        let cells: Vec<_> = (0..columns).map(|column| cell(column, width(column))).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let mut table = String::new();
    for (index, line) in lines.iter().enumerate() {
        table += &render(&|column, width| match text.contains(&column) {
            true => format!("{:<width$}", line[column]),
            false => format!("{:>width$}", line[column]),
        });
        if index == 0 {
            table += &render(&|column, width| {
                "-".repeat(width - 1) + if text.contains(&column) { "-" } else { ":" }
            });
        }
    }
    table
}

/// At least three significant digits, or a dash for what was not measured.
pub(super) fn figure(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value @ 100.0..) => format!("{value:.0}"),
        Some(value @ 10.0..) => format!("{value:.1}"),
        Some(value @ 1.0..) => format!("{value:.2}"),
        Some(value) => format!("{value:.3}"),
    }
}
