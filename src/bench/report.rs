//! Samples as a table, and as a page with plots.

use std::io::Write;

use anyhow::Result;
use plotters::prelude::*;
use tabwriter::TabWriter;

use super::{Cost, Sample};

const COLUMNS: [&str; 15] = [
    "WORKLOAD",
    "SIDE",
    "AGENTS",
    "DONE",
    "FAULTS",
    "RETRIES",
    "TIME",
    "MEDIAN",
    "P99",
    "CPU EACH",
    "BYTES EACH",
    "API WATCHES",
    "API CPU",
    "PROXY CPU",
    "PROXY RSS",
];

const COLORS: [RGBColor; 3] =
    [RGBColor(0xc2, 0x41, 0x0c), RGBColor(0x03, 0x69, 0xa1), RGBColor(0x57, 0x53, 0x4e)];

fn cells(sample: &Sample) -> [String; 15] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let cpu = |cost: Option<Cost>| or_dash(cost.map(|cost| time(cost.cpu_seconds)));
    [
        sample.workload.clone(),
        sample.side.clone(),
        sample.agents.to_string(),
        sample.operations.to_string(),
        (sample.failed + sample.wrong).to_string(),
        sample.retries.to_string(),
        time(sample.seconds),
        time(sample.median_ms / 1e3),
        time(sample.p99_ms / 1e3),
        or_dash(sample.cpu_per_operation().filter(|_| sample.operations > 0).map(time)),
        or_dash(
            sample
                .bytes
                .checked_div(sample.operations)
                .filter(|each| *each > 0)
                .map(|each| each.to_string()),
        ),
        or_dash(sample.apiserver_watches.map(|watches| watches.to_string())),
        cpu(sample.apiserver),
        cpu(sample.proxy),
        or_dash(sample.proxy.map(|cost| format!("{} MiB", cost.peak_resident_bytes >> 20))),
    ]
}

/// Three significant digits, in a unit that suits.
pub fn time(seconds: f64) -> String {
    let (value, unit) = match seconds {
        1.0.. => (seconds, "s"),
        0.001.. => (seconds * 1e3, "ms"),
        _ => (seconds * 1e6, "µs"),
    };
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

/// Lines up rows whose cells are separated by tabs.
pub fn align(rows: &str) -> String {
    let mut writer = TabWriter::new(Vec::new());
    let aligned = writer
        .write_all(rows.as_bytes())
        .ok()
        .and_then(|()| String::from_utf8(writer.into_inner().ok()?).ok());
    aligned.unwrap_or_else(|| rows.into())
}

pub fn table(samples: &[Sample]) -> String {
    let rows: String = samples.iter().map(|sample| cells(sample).join("\t") + "\n").collect();
    align(&format!("{}\n{rows}", COLUMNS.join("\t")))
}

/// One self-contained page. Its text is all ours, so none needs escaping.
pub fn html(samples: &[Sample]) -> Result<String> {
    let mut body = String::new();
    for (at, first) in samples.iter().enumerate() {
        if samples[..at].iter().all(|earlier| earlier.workload != first.workload) {
            let group: Vec<_> = samples
                .iter()
                .filter(|sample| sample.workload == first.workload)
                .cloned()
                .collect();
            let rows: String = group
                .iter()
                .map(|sample| format!("<tr><td>{}", cells(sample)[1..].join("<td>")))
                .collect();
            let header = COLUMNS[1..].join("<th>");
            body += &format!(
                "<h2>{}</h2>{}<table><tr><th>{header}{rows}</table>",
                first.workload,
                plots(&group)?
            );
        }
    }
    Ok(format!(
        "<!doctype html><meta charset=utf-8><title>kube-levee bench</title><style>\
         body{{font:15px system-ui;max-width:64em;margin:2em auto;padding:0 1em}}svg{{max-width:100%;height:auto}}\
         td,th{{text-align:right;padding:.2em .6em;white-space:nowrap}}th{{font-size:75%;color:#555}}</style>\
         <h1>kube-levee bench</h1><p>CPU EACH is per operation, of the process that agents talk to.{body}"
    ))
}

/// CPU and latency against the number of agents, for the samples of one workload, as SVG.
pub fn plots(samples: &[Sample]) -> Result<String> {
    type Series = (String, Vec<(f64, f64)>);
    let series = |side: &str, label: String, value: &dyn Fn(&Sample) -> Option<f64>| -> Series {
        let points = samples
            .iter()
            .filter(|s| s.side == side)
            .filter_map(|s| Some((s.agents as f64, value(s)?)));
        (label, points.collect())
    };
    let other = samples
        .iter()
        .map(|sample| &*sample.side)
        .find(|side| *side != "direct")
        .unwrap_or("proxy");
    let cpu = [
        series("direct", "apiserver, direct".into(), &|s| Some(s.apiserver?.cpu_seconds)),
        series(other, other.into(), &|s| Some(s.proxy?.cpu_seconds)),
        series(other, format!("apiserver, behind {other}"), &|s| Some(s.apiserver?.cpu_seconds)),
    ];
    let latency = ["direct", other].map(|side| series(side, side.into(), &|s| Some(s.median_ms)));

    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (960, 320)).into_drawing_area();
        root.fill(&WHITE)?;
        for (area, (title, lines)) in root
            .split_evenly((1, 2))
            .iter()
            .zip([("CPU (s)", &cpu[..]), ("median latency (ms)", &latency)])
        {
            let points = || lines.iter().flat_map(|(_, points)| points);
            let (right, top) =
                points().fold((1.0, 1e-3), |(x, y), point| (point.0.max(x), point.1.max(y)));
            let mut chart = ChartBuilder::on(area)
                .margin(14)
                .x_label_area_size(40)
                .y_label_area_size(56)
                .build_cartesian_2d(0.0..right * 1.04, 0.0..top * 1.1)?;
            let mut mesh = chart.configure_mesh();
            mesh.x_desc("agents")
                .y_desc(title)
                .label_style(("sans-serif", 15))
                .x_labels(6)
                .y_labels(6)
                .max_light_lines(0);
            mesh.x_label_formatter(&|agents| format!("{agents:.0}"))
                .bold_line_style(BLACK.mix(0.08))
                .draw()?;
            for ((label, points), color) in lines.iter().zip(COLORS) {
                chart.draw_series(
                    points.iter().map(|point| Circle::new(*point, 3, color.filled())),
                )?;
                let line = chart
                    .draw_series(LineSeries::new(points.iter().copied(), color.stroke_width(2)))?;
                line.label(label).legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2))
                });
            }
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font(("sans-serif", 15))
                .draw()?;
        }
        root.present()?;
    }
    Ok(svg)
}
