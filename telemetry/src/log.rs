//! Log lines on standard error, for people or as JSON.

use std::{
    fmt,
    io::{self, IsTerminal},
    str::FromStr,
};

use serde_json::{Map, Value};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    field::{RecordFields, VisitOutput},
    filter::{LevelFilter, Targets},
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields, MakeWriter,
        format::{DefaultVisitor, JsonFields, Writer},
        time::{FormatTime, SystemTime},
    },
    prelude::*,
    registry::LookupSpan,
};

use crate::{Role, Traces, output::Stream};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("give text or json"),
        }
    }
}

/// Call it once. `level` applies to Spillway's own crates; libraries speak only of errors.
pub fn init(level: Level, format: Format, role: Option<Role>, traces: Option<&Traces>) {
    let lines = tracing_subscriber::fmt::layer().with_writer(Stderr { is_urgent: false }).log_internal_errors(false);
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = match format {
        Format::Text => lines.with_ansi(colour).fmt_fields(TextFields).boxed(),
        Format::Json => lines.with_ansi(false).fmt_fields(JsonFields::new()).event_format(JsonLine(role)).boxed(),
    };
    let spans = traces.map(|traces| {
        let layer = tracing_opentelemetry::layer().with_tracer(traces.tracer()).with_context_activation(false);
        let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        // A line logged in a span is sent with it, and those for debugging should not leave the machine.
        layer.with_filter(LevelFilter::INFO)
    });
    let filter = Targets::new().with_default(Level::ERROR).with_target("spillway", level);
    // A gap in the log is reported at every level.
    let filter = filter.with_target("spillway_telemetry::output", Level::WARN);
    // It logs each error that it also returns, and a failed command prints one line.
    let filter = filter.with_target("kube_client", LevelFilter::OFF);
    tracing_subscriber::registry().with(lines).with(spans).with(filter).init();
}

/// Takes each line in one write. An error is urgent, since a process logs one before it starts over or gives up.
struct Stderr {
    is_urgent: bool,
}

impl MakeWriter<'_> for Stderr {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self { ..*self }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self { is_urgent: *event.level() == Level::ERROR }
    }
}

impl io::Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.is_urgent {
            Stream::Stderr.print_urgently(line);
        } else {
            Stream::Stderr.print(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Such a field instructs the exporter of traces, and means nothing in a log.
fn is_for_traces(field: &str) -> bool {
    field.starts_with("otel.")
}

struct TextFields;

impl<'writer> FormatFields<'writer> for TextFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'writer>, fields: R) -> fmt::Result {
        let mut visitor = TextVisitor(DefaultVisitor::new(writer, true));
        fields.record(&mut visitor);
        visitor.0.finish()
    }
}

struct TextVisitor<'writer>(DefaultVisitor<'writer>);

impl Visit for TextVisitor<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if !is_for_traces(field.name()) {
            self.0.record_debug(field, value);
        }
    }
}

/// One flat object: the fields of the event's spans lie beside its own, so `request_id` is always in one place.
struct JsonLine(Option<Role>);

impl<S: Subscriber + for<'span> LookupSpan<'span>> FormatEvent<S, JsonFields> for JsonLine {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (mut time, mut own) = (String::new(), String::new());
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        context.format_fields(Writer::new(&mut own), event)?;
        let mut line = Map::new();
        line.insert("timestamp".into(), time.into());
        line.insert("level".into(), event.metadata().level().as_str().into());
        line.extend(self.0.map(|role| ("role".into(), role.name().into())));
        line.insert("target".into(), event.metadata().target().into());
        let mut add = |fields: &str| {
            let fields: Map<_, _> = serde_json::from_str(fields).unwrap_or_default();
            line.extend(fields.into_iter().filter(|(name, _)| !is_for_traces(name)));
        };
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            add(span.extensions().get::<FormattedFields<JsonFields>>().map_or("", |fields| fields));
        }
        add(&own);
        writeln!(writer, "{}", Value::Object(line))
    }
}
