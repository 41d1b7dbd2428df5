import { exec } from 'node:child_process'

/** What a signing command is told about the request that it signs. */
interface Unsigned {
  readonly method: string
  readonly url: URL
  readonly key: string | undefined
  readonly body: Uint8Array
}

/** Gives the headers that sign one request. */
export type Signer = (request: Unsigned) => Promise<Readonly<Record<string, string>>>

/**
 * Runs the user's shell command for one request, and returns the lines that it printed. The request reaches it through
 * its environment and its standard input, so no part of it is ever read by the shell.
 */
export function runSigningCommand(command: string, request: Unsigned, timeoutMs: number): Promise<string[]> {
  const { method, url, key = '', body } = request
  const env = {
    ...process.env,
    REQUEST_METHOD: method,
    REQUEST_URL: url.href,
    REQUEST_PATH: url.pathname + url.search,
    REQUEST_KEY: key,
  }
  return new Promise((resolve, reject) => {
    const child = exec(command, { env, timeout: timeoutMs }, (error, stdout, stderr) => {
      const lines = stdout.split('\n').filter((line) => line.trim() !== '')
      // The command line may hold a secret, so the error, which repeats it, is not passed on.
      const failure = error?.killed ? 'timed out' : error ? `ended with ${error.code ?? error.signal}` : undefined
      if (failure) reject(new Error(`The signing command ${failure}. ${stderr.slice(0, 500)}`.trim()))
      else if (lines.length === 0) reject(new Error("The signing command printed nothing: it must print 'Name: value'"))
      else resolve(lines)
    })
    // A command that signs no body may end without reading it.
    child.stdin?.on('error', () => {}).end(body)
  })
}
