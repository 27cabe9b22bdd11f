; What thread_pool.ll takes from POSIX, made of kernel32's calls. A mutex is a slim lock.

declare dllimport void @AcquireSRWLockExclusive(ptr)
declare dllimport i32 @CloseHandle(ptr)
declare dllimport ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare dllimport i32 @GetCurrentProcessId()
declare dllimport void @ReleaseSRWLockExclusive(ptr)
declare dllimport i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare dllimport i32 @SwitchToThread()
declare dllimport ptr @VirtualAlloc(ptr, ptr, i32, i32)
declare dllimport i32 @VirtualFree(ptr, i64, i32)
declare dllimport i32 @WaitForSingleObject(ptr, i32)
declare dllimport void @WakeConditionVariable(ptr)

; Whole pages are both zeroed and aligned, so one `free` serves both ways to allocate.
define internal ptr @pages(ptr %bytes) nounwind {
  ; MEM_COMMIT | MEM_RESERVE, and PAGE_READWRITE
  %memory = call ptr @VirtualAlloc(ptr null, ptr %bytes, i32 u0x3000, i32 4)
  ret ptr %memory
}

define internal ptr @calloc(ptr %one, ptr %bytes) nounwind {
  %memory = call ptr @pages(ptr %bytes)
  ret ptr %memory
}

define internal i32 @posix_memalign(ptr %result, ptr %alignment, ptr %bytes) nounwind {
  %memory = call ptr @pages(ptr %bytes)
  store ptr %memory, ptr %result
  %failed = icmp eq ptr %memory, null
  %status = select i1 %failed, i32 12, i32 0  ; ENOMEM
  ret i32 %status
}

define internal void @free(ptr %memory) nounwind {
  call i32 @VirtualFree(ptr %memory, i64 0, i32 u0x8000)  ; MEM_RELEASE
  ret void
}

define internal i32 @getpid() nounwind {
  %id = call i32 @GetCurrentProcessId()
  ret i32 %id
}

define internal i32 @sched_yield() nounwind {
  call i32 @SwitchToThread()
  ret i32 0
}

define internal i32 @pthread_create(ptr %result, ptr %options, ptr %start, ptr %argument) nounwind {
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %start, ptr %argument, i32 0, ptr null)
  store ptr %thread, ptr %result
  %failed = icmp eq ptr %thread, null
  %status = select i1 %failed, i32 11, i32 0  ; EAGAIN
  ret i32 %status
}

define internal i32 @pthread_join(ptr %thread, ptr %result) nounwind {
  call i32 @WaitForSingleObject(ptr %thread, i32 -1)  ; INFINITE
  call i32 @CloseHandle(ptr %thread)
  ret i32 0
}

define internal i32 @pthread_mutex_init(ptr %mutex, ptr %options) nounwind {
  store ptr null, ptr %mutex  ; SRWLOCK_INIT
  ret i32 0
}

define internal i32 @pthread_mutex_lock(ptr %mutex) nounwind {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret i32 0
}

define internal i32 @pthread_mutex_unlock(ptr %mutex) nounwind {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret i32 0
}

define internal i32 @pthread_mutex_destroy(ptr %mutex) nounwind {
  ret i32 0
}

define internal i32 @pthread_cond_init(ptr %condition, ptr %options) nounwind {
  store ptr null, ptr %condition  ; CONDITION_VARIABLE_INIT
  ret i32 0
}

define internal i32 @pthread_cond_wait(ptr %condition, ptr %mutex) nounwind {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret i32 0
}

define internal i32 @pthread_cond_signal(ptr %condition) nounwind {
  call void @WakeConditionVariable(ptr %condition)
  ret i32 0
}

define internal i32 @pthread_cond_destroy(ptr %condition) nounwind {
  ret i32 0
}
