import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { type IncomingHttpHeaders, type IncomingMessage, request, type Server } from 'node:http'
import type { AddressInfo } from 'node:net'
import { text } from 'node:stream/consumers'
import { createGuard, type Guard } from '../../http/guard.js'
import type { StoredResponse } from '../../http/response.js'
import { Run } from '../../http/run/run.js'
import { openMemory } from '../../stores/memory/index.js'

type Operation = ReturnType<Guard['operationOf']>

/** What the handler must answer, in its framework's usual way. It has either `json` or `chunks`. */
export interface Answer {
  /** Default 201. */
  readonly status?: number
  readonly headers?: Readonly<Record<string, string>>
  readonly json?: object
  /** To be sent as a stream. */
  readonly chunks?: Iterable<Buffer> | AsyncIterable<Buffer>
}

export interface SuiteApp {
  /** The handler awaits this with its operation and the parsed body, and lets it throw. */
  work(operation: Operation, json: Record<string, unknown>): Answer | Promise<Answer>
  /**
   * If this is set when a request arrives, code outside the guard waits for it, and then answers 429 with
   * `Retry-After: 1` as a timeout would, without waiting for the handler.
   */
  interruption: Promise<void> | undefined
}

export interface Received {
  readonly status: number | undefined
  readonly headers: IncomingHttpHeaders
  readonly body: string
}

export const LIMITS = { requestBytes: 50_000, responseBytes: 100_000 }

/** The guard and the app that the cases share. */
export class Rig {
  readonly app: SuiteApp = { work: () => ({ json: {} }), interruption: undefined }
  readonly guard: Guard
  private trial: Trial | undefined

  constructor() {
    const quiet = (): void => {}
    const logger = { info: quiet, warn: quiet, error: quiet }
    this.guard = createGuard({ store: openMemory(), logger, limits: LIMITS })
    this.watchRuns()
  }

  async during(server: Server, check: (trial: Trial) => Promise<void>): Promise<void> {
    this.trial = new Trial(this, server)
    try {
      await check(this.trial)
    } finally {
      this.trial = undefined
      this.app.interruption = undefined
    }
  }

  /** Lets a case step in between the adapter and the flow. */
  private watchRuns(): void {
    const routeFor = this.guard.route.bind(this.guard)
    this.guard.route = (policy) => {
      const route = routeFor(policy)
      const begin = route.begin.bind(route)
      route.begin = async (...args) => {
        const run = await begin(...args)
        const { trial } = this
        if (!trial || !(run instanceof Run)) return run
        const finish = run.finish.bind(run)
        run.finish = async (...finishArgs) => {
          await trial.beforeSave?.()
          const delivery = await finish(...finishArgs)
          trial.saved.open()
          return trial.instead ? { instead: trial.instead } : delivery
        }
        return run
      }
      return route
    }
  }
}

/** One case's key, and the requests that it sends with it. */
export class Trial {
  /** The operation id of each run of the handler. */
  readonly runs: string[] = []
  /** Opens when the adapter has saved a response. */
  readonly saved = latch()
  beforeSave: (() => Promise<void>) | undefined
  /** What the flow will send in place of the handler's answer. */
  instead: StoredResponse | undefined
  private readonly key = randomUUID()

  constructor(
    private readonly rig: Rig,
    readonly server: Server,
  ) {}

  handleWith(work: SuiteApp['work']): void {
    this.rig.app.work = (operation, json) => {
      this.runs.push(operation.id)
      return work(operation, json)
    }
  }

  interruptAt(moment: Promise<void> | undefined): void {
    this.rig.app.interruption = moment
  }

  async send(
    body = '{"amount":100}',
    { withKey = true, signal = AbortSignal.timeout(10_000) } = {},
  ): Promise<Received> {
    const { port } = this.server.address() as AddressInfo
    const headers = { 'content-type': 'application/json', ...(withKey && { 'idempotency-key': this.key }) }
    const sent = request({ host: '127.0.0.1', port, path: '/pay', method: 'POST', agent: false, headers, signal })
    sent.on('error', () => {}).end(body)
    const [response] = (await once(sent, 'response')) as [IncomingMessage]
    return { status: response.statusCode, headers: response.headers, body: await text(response) }
  }
}

/** A promise that a case opens, to put a race in order. */
export function latch(): Promise<void> & { open(): void } {
  let open = (): void => {}
  const opened = new Promise<void>((resolve) => {
    open = resolve
  })
  return Object.assign(opened, { open })
}
