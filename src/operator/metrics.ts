import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import type { Listener } from '../core/events.js'
import type { Keys } from '../keys/keys.js'
import { storeHealth } from './store-health.js'
import { summarize } from './summary.js'

/** A guard, a `once`, or a `Keys`. */
export interface Watched {
  subscribe(listener: Listener): () => void
}

export interface MetricsOptions {
  readonly watch: readonly Watched[]
  /** Read at each scrape, for the number and age of unknown keys. */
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
  const answers = counter(
    'answers',
    'Requests answered without running: replayed, or a refusal code',
    'route',
    'answer',
  )
  const keyless = counter('requests_without_key', 'Requests that had no key, refused or passed on', 'route')
  const verdicts = counter('verdicts', 'Unknown keys settled', 'outcome', 'by')
  const contradictions = counter('contradictions', 'Late results that contradicted a verdict')
  const faults = counter('faults', 'Failures of the store, a record or a hook', 'source')
  const latency = new Histogram({
    name: 'unavez_store_call_seconds',
    help: 'Time that a store call took, with its wait for a batch',
    labelNames: ['call'],
    buckets: [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 4],
    registers,
  })

  // One walk serves the gauges of one scrape. If the store is down they are NaN, and the counters still get out.
  let walk: Promise<{ unknown: number; oldestMs: number }> | undefined
  const gauge = (name: string, help: string, read: (summary: Awaited<NonNullable<typeof walk>>) => number): Gauge =>
    new Gauge({
      name: `unavez_${name}`,
      help,
      registers,
      async collect() {
        walk ??= summarize(keys)
          .catch(() => ({ unknown: Number.NaN, oldestMs: Number.NaN }))
          .finally(() => (walk = undefined))
        this.set(read(await walk))
      },
    })
  gauge('unknown_keys', 'Keys held as unknown, in the whole store', ({ unknown }) => unknown)
  gauge(
    'oldest_unknown_key_age_seconds',
    'Time since the claim of the oldest unknown key',
    ({ oldestMs }) => oldestMs / 1000,
  )

  new Gauge({
    name: 'unavez_store_stopped',
    help: '1 while the store serves nothing because it lost writes or its clock leapt',
    registers,
    async collect() {
      const health = await storeHealth(keys)
      this.set(health === 'store-unavailable' ? Number.NaN : Number(health !== 'ready'))
    },
  })

  // A series that first appears at 1 shows no increase, and its alert would stay silent.
  for (const source of ['store', 'record', 'reconcile']) faults.inc({ source }, 0)

  const count: Listener = (event) => {
    if (event.type === 'store-call') latency.observe({ call: event.call }, event.durationMs / 1000)
    else if (event.type === 'finished') outcomes.inc({ route: event.route, outcome: event.outcome })
    else if (event.type === 'unguarded') keyless.inc({ route: event.route })
    else if (event.type === 'contradiction') contradictions.inc()
    else if (event.type === 'fault') faults.inc({ source: event.source })
    else if (event.type === 'verdict')
      verdicts.inc({ outcome: event.outcome, by: event.by === 'reconciler' ? event.by : 'operator' })
    else if (event.type === 'answered') {
      answers.inc({ route: event.route, answer: event.answer })
      if (event.answer === 'IDEMPOTENCY_KEY_REQUIRED') keyless.inc({ route: event.route })
    }
  }
  for (const source of watch) source.subscribe(count)
  return registry
}
