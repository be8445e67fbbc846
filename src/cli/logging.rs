//! The log of the commands that keep running.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

#[derive(Debug, clap::Args)]
pub struct LogFlags {
    /// error, warn, info or debug, which for `serve` logs each request
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: Level,

    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogFlags {
    /// Starts the log, and returns a function that changes its level. Only our own events are logged,
    /// because those of libraries can hold headers.
    pub fn start_logging(&self) -> impl Fn(Level) + Send + use<> {
        let output = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let output = match self.log_format {
            LogFormat::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => output.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let ours = |level| Targets::new().with_target("kube_levee", level);
        let (filter, handle) = reload::Layer::new(ours(self.log_level));
        tracing_subscriber::registry().with(output).with(filter).init();
        move |level| {
            // This fails only once the subscriber is gone, and ours lasts as long as the process.
            let _ = handle.reload(ours(level));
        }
    }
}
