import type { Verdict } from './rounds.js'

const [WIDTH, LEFT, ROW, TOP] = [900, 420, 30, 44]

/** One bar for each ratio, with a mark at its target. */
export function chartOf(verdicts: readonly Verdict[]): string {
  const rows = verdicts.flatMap(({ measure, met, ratio }) => (ratio ? [{ measure, met, ...ratio }] : []))
  const most = Math.max(...rows.flatMap(({ value, target }) => [value, target]))
  const x = (value: number): number => Math.round(LEFT + ((WIDTH - LEFT - 120) * value) / most)
  const bars = rows.map(({ measure, met, value, target }, index) => {
    const y = TOP + index * ROW
    return `<text x="${LEFT - 12}" y="${y + 14}" text-anchor="end">${measure}</text>
<rect x="${LEFT}" y="${y}" width="${x(value) - LEFT}" height="18" rx="3" fill="${met ? '#2a9d84' : '#e0a23a'}"/>
<rect x="${x(target) - 1}" y="${y - 3}" width="2" height="24"/>
<text x="${x(Math.max(value, target)) + 8}" y="${y + 14}">${value.toFixed(2)}×${met ? '' : ', missed'}</text>`
  })
  const height = TOP + rows.length * ROW + 8
  return `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${height}" font-family="sans-serif" font-size="13" fill="#18211f">
<title>Measured ratios against their targets</title>
<rect width="${WIDTH}" height="${height}" fill="#fff"/>
<text x="${LEFT}" y="24" font-weight="bold">Throughput ratio. The black mark is the target.</text>
${bars.join('\n')}
</svg>
`
}
