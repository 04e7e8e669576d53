// Formats times, durations and counts for display.

const TIME_OPTIONS = {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
};
const DATE_OPTIONS = { year: "numeric", month: "short", day: "numeric" };
const timeFormat = new Intl.DateTimeFormat(undefined, TIME_OPTIONS);
const dateTimeFormat = new Intl.DateTimeFormat(undefined, { ...TIME_OPTIONS, ...DATE_OPTIONS });

// Formats `time` in the browser's time zone. Today's date is omitted unless `withDate` is true.
export function formatTime(time, { withDate = false } = {}) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return (withDate || !isToday ? dateTimeFormat : timeFormat).format(date);
}

export function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}
