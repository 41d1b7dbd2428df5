// npm run simulate -- [--seeds 2000] [--from 1] [--fault KIND], or --seed N to replay one with its trace.
import { parseArgs } from 'node:util'
import { simulate } from './simulator/run.js'

const { values } = parseArgs({
  options: {
    seeds: { type: 'string', default: '2000' },
    from: { type: 'string', default: '1' },
    seed: { type: 'string' },
    // Only a fault of this kind, such as "two effects", ends the run.
    fault: { type: 'string', default: '' },
  },
})
const [from, seeds] = values.seed ? [Number(values.seed), 1] : [Number(values.from), Number(values.seeds)]
if (!Number.isInteger(from) || !Number.isInteger(seeds) || seeds < 1)
  throw new Error('--seed, --seeds and --from take whole numbers')

const totals: Record<string, number> = {}
const startedAt = performance.now()
for (let seed = from; seed < from + seeds; seed++) {
  const result = await simulate(seed)
  const faults = result.faults.filter((fault) => fault.startsWith(values.fault))
  for (const [name, count] of Object.entries(result.counts)) totals[name] = (totals[name] ?? 0) + count
  if (faults.length > 0 || values.seed) {
    const trace: string[] = []
    await simulate(seed, trace)
    console.log(trace.join('\n'))
  }
  if (faults.length > 0) {
    console.log(
      `\nSeed ${seed} fails:\n  ${faults.slice(0, 5).join('\n  ')}\nReplay it with: npm run simulate -- --seed ${seed}`,
    )
    // `process.exit` would cut a long trace short in a pipe.
    process.exitCode = 1
    break
  }
  if ((seed - from + 1) % 5000 === 0) console.log(`${seed - from + 1} seeds pass`)
}
if (!process.exitCode) {
  const seen = Object.entries(totals)
    .sort()
    .map(([name, count]) => `${count} ${name}`)
  const seconds = Math.round((performance.now() - startedAt) / 1000)
  console.log(`Seeds ${from} to ${from + seeds - 1} pass, in ${seconds} s: ${seen.join(', ')}`)
}
