import { type Author, HANDLER } from '../../http/run/outcome.js'
import type { Run } from '../../http/run/run.js'

/**
 * What the handler itself has said. Hooks and error handlers may rework its answer before it is whole, so the first
 * word is kept, and the flow compares the final response with it.
 */
export class Authorship {
  private first: Author | undefined
  private isUncertain = false

  constructor(private readonly run?: Pick<Run, 'noteThrow'>) {}

  get isGiven(): boolean {
    return this.first !== undefined
  }

  /** The handler answered with this status. With none, it passed the request on, or ended with no answer. */
  answered(status: number | undefined): void {
    this.first ??= { by: 'later-code', handlerStatus: status }
  }

  /** The handler threw, or other code did once the handler had answered. */
  threw(error: unknown): void {
    if (this.first?.by === 'error-handler') return
    this.run?.noteThrow()
    // An error that follows the answer says nothing about the work, whatever status or code it carries.
    this.first = this.first
      ? { by: 'error-handler', error: new Error('The answer failed'), followsAnswer: true }
      : { by: 'error-handler', error }
  }

  /** What seems to be the handler's word may be somebody else's. It can then complete the key, but not free it. */
  markUncertain(): void {
    this.isUncertain = true
  }

  /** Who made the final response, which has this status. */
  authorOf(status: number): Author {
    const { first } = this
    const author = !first || (first.by === 'later-code' && first.handlerStatus === status) ? HANDLER : first
    return this.isUncertain ? { ...author, unsure: true } : author
  }
}
