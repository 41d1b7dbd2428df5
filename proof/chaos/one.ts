// A process that runs the one scenario that `proof/chaos.ts` gives it, and sends back the outcome.
import { type Plan, runChaos, type View } from './run.js'
import { SCENARIOS } from './scenarios.js'

export interface Job {
  readonly name: string
  readonly plan: Plan
  /** The bundle of the payments API. */
  readonly program: string
}

const PROGRESS_EVERY_MS = 30_000
/** A busy machine makes a run slow, so only one that stands still for this long has failed. */
const STUCK_AFTER_MS = 300_000

const { name, plan, program }: Job = JSON.parse(process.argv[2] ?? '')
for (const ending of ['SIGINT', 'SIGTERM', 'disconnect']) process.on(ending, () => process.exit(130))

let view: View = { progress: () => 'starting the servers', troubles: async () => [] }
let [said, movedAt] = ['', performance.now()]
setInterval(async () => {
  if (view.progress() !== said) [said, movedAt] = [view.progress(), performance.now()]
  console.log(`  ${name}: ${said}`)
  if (performance.now() - movedAt <= STUCK_AFTER_MS) return
  throw new Error([`${name} is stuck: some operation has no answer`, ...(await view.troubles())].join('\n'))
}, PROGRESS_EVERY_MS)

const stores = await SCENARIOS[name as keyof typeof SCENARIOS].start()
const outcome = await runChaos(stores, plan, program, (given) => (view = given))
process.send?.(outcome, () => process.exit(0))
