import { type KeyRecord, openWait, signalFor } from '../model/record.js'
import { CrashError, type TestApp } from './test-app.js'

/** What a test does to its app. */
export interface Script<App, Client = unknown> {
  /** Makes the request or the call, the same each time. */
  call(app: TestApp<App, Client>): Promise<unknown>
  /** Plays the world outside at each `waitFor`: it signals or cancels, and is called again if it crashes. Otherwise the wait times out. */
  whenWaiting?(app: TestApp<App, Client>, wait: { readonly key: string; readonly name: string }): unknown
}

const MOST_WAKINGS = 1000

/** Makes the test's call, and sees its operation through its waits. */
export class Play<App, Client> {
  /** The waits that `whenWaiting` has dealt with. */
  private readonly told = new Set<string>()

  constructor(
    private readonly test: Script<App, Client>,
    private readonly app: TestApp<App, Client>,
    private readonly isExpected: (error: unknown) => boolean,
  ) {}

  async run(): Promise<unknown> {
    const { test, app, told } = this
    const answer = await this.tolerate(() => test.call(app))
    for (let wakings = 0; wakings < MOST_WAKINGS; wakings++) {
      // A defined operation may have been only started.
      await app.sweep()
      const wait = (await app.records()).flatMap(signalAwaited).find(({ id }) => !told.has(id))
      if (wait) {
        await this.tolerate(() => test.whenWaiting?.(app, { key: wait.key, name: wait.name }))
        told.add(wait.id)
      } else if (!(await app.wakeNext(() => true))) {
        // A caller that was told to wait comes back for its answer.
        return wakings === 0 ? answer : this.tolerate(() => test.call(app))
      }
    }
    throw new Error(`The operation has waited ${MOST_WAKINGS} times, and has not ended: test a shorter one`)
  }

  private async tolerate(call: () => unknown): Promise<unknown> {
    try {
      return await call()
    } catch (error) {
      if (error instanceof CrashError || !this.isExpected(error)) throw error
      return undefined
    }
  }
}

function signalAwaited(record: KeyRecord): { id: string; key: string; name: string }[] {
  const wait = openWait(record)
  if (wait?.kind !== 'signal' || signalFor(record, wait)) return []
  return [{ id: `${record.operationId} ${wait.name}`, key: record.key, name: wait.name }]
}
