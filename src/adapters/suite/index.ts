// `unavez/adapter-suite`: what every adapter must do, as cases for any test runner.
import type { Server } from 'node:http'
import type { Guard } from '../../http/guard.js'
import { casesFor } from './cases.js'
import { Rig, type SuiteApp } from './rig.js'

export type { Answer, SuiteApp } from './rig.js'

export interface AdapterCase {
  readonly name: string
  /** Rejects if the adapter is at fault. The server listens on 127.0.0.1. Cases must not run at the same time. */
  run(server: Server): Promise<void>
}

export interface AdapterSuite {
  /** Guard `POST /pay` with this, for the tenant `shop`. */
  readonly guard: Guard
  /** What your server's handler and outer middleware must ask, on each request. */
  readonly app: SuiteApp
  readonly cases: readonly AdapterCase[]
}

export interface AdapterSuiteOptions {
  /** False for a framework in which the adapter never sees another's answer, so that it cannot mark it. */
  readonly marksOtherAnswers?: boolean | undefined
  /** False for a framework in which a late answer misses the app's middleware, so that it must not be replayed. */
  readonly replaysLateAnswers?: boolean | undefined
}

export function createAdapterSuite({
  marksOtherAnswers = true,
  replaysLateAnswers = true,
}: AdapterSuiteOptions = {}): AdapterSuite {
  const rig = new Rig()
  const cases = Object.entries(casesFor(marksOtherAnswers, replaysLateAnswers)).map(([name, check]) => ({
    name,
    run: (server: Server) => rig.during(server, check),
  }))
  return { guard: rig.guard, app: rig.app, cases }
}
