/** MySQL undoes only the statement that failed. Here, as on PostgreSQL, that fails the whole transaction. */

/** White space or a comment. */
const GAP = String.raw`(?:\s|/\*(?:[^*]|\*(?!/))*\*/|(?:--|#)[^\n]*\n)`
const ROLLBACK_TO_SAVEPOINT = new RegExp(`^${GAP}*rollback${GAP}+(?:work${GAP}+)?to\\b`, 'i')

/** The work's statements in one transaction. They go one at a time, so that none is on its way when another fails. */
export class Statements {
  private last: Promise<unknown> = Promise.resolve()
  private failed = false

  get hasFailed(): boolean {
    return this.failed
  }

  /** No savepoint can be made after a failure, so a rollback to any savepoint takes the failure back. */
  send<Result>(text: string, run: () => Promise<Result>): Promise<Result> {
    const result = this.last.then(async () => {
      if (!ROLLBACK_TO_SAVEPOINT.test(text)) this.assertNoFailure()
      try {
        const answer = await run()
        this.failed = false
        return answer
      } catch (error) {
        this.failed = true
        throw error
      }
    })
    this.last = result.catch(() => {})
    return result
  }

  /** Resolves once every statement so far has its answer. */
  answered(): Promise<unknown> {
    return this.last
  }

  assertNoFailure(): void {
    if (!this.failed) return
    throw new Error(
      'A statement of this transaction has failed, so it takes no other and cannot commit. ' +
        'Run a statement that may fail in a savepoint, and roll back to that',
    )
  }
}
