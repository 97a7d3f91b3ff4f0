// Figures as people read them.

export const whole = (number) => Math.round(number).toLocaleString("en");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(share > 0.99 && share < 1 ? 1 : 0)}%`;
export const rate = (tokens) => `${tokens > 0 && tokens < 100 ? tokens.toFixed(1) : whole(tokens)} tok/s`;
export const duration = (ms) => (ms < 1000 ? `${whole(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const facts = (...parts) => parts.filter(Boolean).join(" · ");
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function size(bytes) {
  const power = Math.min(4, Math.max(1, Math.floor(Math.log2(bytes) / 10)));
  return `${(bytes / 1024 ** power).toFixed(power > 2 ? 2 : 1)} ${"KMGT"[power - 1]}iB`;
}
