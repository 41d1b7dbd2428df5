import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import type { FaultSource, Listener } from '../../engine/events.js'
import type { Keys } from '../keys/keys.js'
import { addGauges, SAME_IN_EVERY_WORKER } from './gauges.js'
import { StepLabels } from './step-labels.js'

/** A series that first appears at 1 shows no increase, and its alert would stay silent. So these start at 0. */
const ALERTED_FAULTS: readonly FaultSource[] = ['store', 'record', 'reconcile', 'steps', 'value', 'service']

/** A guard, a `once`, or a `Keys`. */
export interface Watched {
  subscribe(listener: Listener): () => void
}

export interface MetricsOptions {
  readonly watch: readonly Watched[]
  /** Read at each scrape, for the number and age of unknown and paused keys. */
  readonly keys: Keys
  /** Default: a new one. */
  readonly registry?: Registry | undefined
}

/**
 * Prometheus metrics. No label holds a key or a tenant.
 *
 * @example
 * const registry = createMetrics({ watch: [guard], keys: createKeys({ store }) })
 * app.get('/metrics', () => registry.metrics())
 */
export function createMetrics({ watch, keys, registry = new Registry() }: MetricsOptions): Registry {
  const registers = [registry]
  const counter = (name: string, help: string, ...labelNames: string[]): Counter =>
    new Counter({ name: `unavez_${name}_total`, help, labelNames, registers })
  const outcomes = counter('outcomes', 'Attempts that ended, by outcome', 'route', 'outcome')
  const steps = counter('steps', 'Steps that ran, by outcome', 'route', 'step', 'outcome')
  const answers = counter(
    'answers',
    'Requests answered without running: replayed, or a refusal code',
    'route',
    'answer',
  )
  const keyless = counter('requests_without_key', 'Requests that had no key, refused or passed on', 'route')
  const letThrough = counter(
    'let_through',
    'Requests that ran, and that enforce would have stopped',
    'route',
    'finding',
  )
  const limited = counter('limit_refusals', 'Requests turned away at a limit', 'limit')
  const verdicts = counter('verdicts', 'Unknown keys and steps settled', 'outcome', 'by')
  const contradictions = counter('contradictions', 'Late results that contradicted a verdict')
  const faults = counter('faults', 'Failures of the store, a record, a hook or the code around steps', 'source')
  const upstreamDown = new Gauge({
    name: 'unavez_upstream_down',
    help: '1 while a gateway claims no keys because its upstream is down',
    registers,
    ...SAME_IN_EVERY_WORKER,
  })
  const latency = new Histogram({
    name: 'unavez_store_call_seconds',
    help: 'Time that a store call took, with its wait for a batch',
    labelNames: ['call'],
    buckets: [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 4],
    registers,
  })

  const stepLabels = new StepLabels()
  addGauges(registry, keys, stepLabels)
  for (const source of ALERTED_FAULTS) faults.inc({ source }, 0)

  const count: Listener = (event) => {
    if (event.type === 'store-call') latency.observe({ call: event.call }, event.durationMs / 1000)
    else if (event.type === 'finished') outcomes.inc({ route: event.route, outcome: event.outcome })
    else if (event.type === 'unguarded') keyless.inc({ route: event.route })
    else if (event.type === 'limited') limited.inc({ limit: event.limit })
    else if (event.type === 'upstream') upstreamDown.set(Number(event.isDown))
    else if (event.type === 'contradiction') contradictions.inc()
    else if (event.type === 'fault') faults.inc({ source: event.source })
    else if (event.type === 'verdict')
      verdicts.inc({ outcome: event.outcome, by: event.by === 'reconciler' ? event.by : 'operator' })
    else if (event.type === 'let-through') {
      letThrough.inc({ route: event.route, finding: event.finding })
      if (event.finding === 'noKey') keyless.inc({ route: event.route })
    } else if (event.type === 'step') {
      const { route, step, outcome } = event
      steps.inc({ route, step: stepLabels.labelOf(route, step, event), outcome })
    } else if (event.type === 'answered') {
      answers.inc({ route: event.route, answer: event.answer })
      if (event.answer === 'IDEMPOTENCY_KEY_REQUIRED') keyless.inc({ route: event.route })
    }
  }
  for (const source of watch) source.subscribe(count)
  return registry
}
